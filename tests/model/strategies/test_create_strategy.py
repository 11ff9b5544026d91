import re
import subprocess
import sys
from pathlib import Path

import pytest

from boxloop_model.data.images import LazyImage
from boxloop_model.errors import BoxloopError
from boxloop_model.strategies import BUILT_IN_STRATEGIES, create_strategy

PLUGIN_SOURCE = """
from boxloop_model.strategies.interface import ScoringStrategy

class Widest(ScoringStrategy):
    def score(self, model, image):
        return image.size[0]
"""
IMPORT_CHECK_SOURCE = """
import sys
from boxloop_model.strategies import BUILT_IN_STRATEGIES, create_strategy

for name in BUILT_IN_STRATEGIES:
    create_strategy(name)
assert not {"torch", "scipy"} & sys.modules.keys()
"""


def test_strategy_from_another_package(tmp_path, monkeypatch):
    Path("widest.py").write_text(PLUGIN_SOURCE)
    Path("widest-1.dist-info").mkdir()
    Path("widest-1.dist-info/METADATA").write_text("Name: widest\nVersion: 1\n")
    Path("widest-1.dist-info/entry_points.txt").write_text("[boxloop.strategies]\nwidest = widest:Widest\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("widest", "widest:Widest"):
        assert create_strategy(name).assess(None, LazyImage("key", (200, 100), None))["score"] == 200
    for name, message in [
        ("best", ", ".join([*BUILT_IN_STRATEGIES, "widest"])),
        ("widest:Tallest", "cannot be loaded"),
        ("widest:ScoringStrategy", "is not a strategy"),
    ]:
        with pytest.raises(BoxloopError, match=re.escape(message)):
            create_strategy(name)


def test_creating_a_built_in_strategy_imports_neither_torch_nor_scipy():
    subprocess.run([sys.executable, "-c", IMPORT_CHECK_SOURCE], check=True)
