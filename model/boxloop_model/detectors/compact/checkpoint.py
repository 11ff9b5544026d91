"""Saves the state of a compact model's training, so that an interrupted one continues from there.

The optimizer's momentum and the replay buffer are not saved. Both are rebuilt within tens of steps.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from pydantic import BaseModel, NonNegativeInt

from boxloop_model.detectors.compact.model import CompactModel, PrequentialSample, collect_tensors, load_tensors
from boxloop_model.utils.files import write_atomically
from boxloop_model.utils.hashing import compute_hash
from boxloop_model.utils.progress import ProgressCallback

SAVE_INTERVAL_SECONDS = 60
POSITION_KEY = "position"


class _Position(BaseModel):
    input_hash: str
    step: NonNegativeInt
    sample_count: NonNegativeInt | None


class TrainingCheckpoint:
    def __init__(self, path: Path | None, model: CompactModel) -> None:
        """Restore the weights of `model` from `path`, if that is a checkpoint for its labeled images.

        If `path` is None, nothing is read or saved.
        """
        metadata = model.metadata
        self._path = path
        self._network = model.network
        self._input_hash = compute_hash(
            metadata.backbone_fingerprint, metadata.class_count, metadata.trained_fingerprints
        )
        self._saved_at = time.monotonic()
        self.step = 0
        """The number of completed steps in the current phase."""
        self.prequential_samples: Sequence[PrequentialSample] | None = None
        """The predictions between the two phases. None while the head is trained."""
        if path:
            with suppress(FileNotFoundError, safetensors.SafetensorError, KeyError, ValueError):  # it starts again
                self._restore(path)

    def start_fine_tuning(self, prequential_samples: Sequence[PrequentialSample]) -> None:
        self.step = 0
        self.prequential_samples = prequential_samples

    def wrap_progress(self, report_progress: ProgressCallback) -> ProgressCallback:
        """Return a phase's callback. It saves periodically, after the last step, and if `report_progress` raises."""

        def report_and_save(stage: str, done: int, total: int) -> None:
            self.step = done
            try:
                report_progress(stage, done, total)
            except BaseException:
                self._save()
                raise
            if done == total or time.monotonic() - self._saved_at > SAVE_INTERVAL_SECONDS:
                self._save()

        return report_and_save

    def _restore(self, path: Path) -> None:
        with safetensors.safe_open(path, "pt") as file:
            position = _Position.model_validate_json((file.metadata() or {})[POSITION_KEY])
        if position.input_hash == self._input_hash:
            samples = load_tensors(self._network, safetensors.torch.load(path.read_bytes()), position.sample_count or 0)
            self.step = position.step
            self.prequential_samples = None if position.sample_count is None else samples

    def _save(self) -> None:
        if self._path is None:
            return
        samples = self.prequential_samples
        sample_count = None if samples is None else len(samples)
        position = _Position(input_hash=self._input_hash, step=self.step, sample_count=sample_count)
        tensors = {
            name: each.cpu().contiguous() for name, each in collect_tensors(self._network, samples or ()).items()
        }
        write_atomically(self._path, safetensors.torch.save(tensors, {POSITION_KEY: position.model_dump_json()}))
        self._saved_at = time.monotonic()
