"""`boxloop demo`: a separate Label Studio and a boxloop server, with a project ready to label."""

from pathlib import Path


def get_demo_model_dir(model_dir: Path) -> Path:
    """Return the MODEL_DIR of the demo's server, given the configured `model_dir`."""
    return model_dir / "demo" / "boxloop"
