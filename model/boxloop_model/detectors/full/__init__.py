"""The full detectors: torchvision and transformers networks that are fine-tuned end to end.

`trainer.py` is the entry point. It builds a `Network` (`network.py`, `architectures/`), initializes it from a
checkpoint (`checkpoints.py`, `weight_transfer.py`), trains it (`training.py`, `augmentation.py`) and returns a
`FullModel` (`model.py`).
"""
