"""The compact detector: a small timm backbone and the dense head's trunk, trained end to end.

`trainer.py` is the entry point. It selects the input size and the tiles (`geometry.py`), builds the network
(`network.py`, `backbone.py`, `tiles.py`), trains it (`training.py`, `samples.py`, `replay_buffer.py`) on labeled
images and on a teacher's predictions (`pseudo_labels.py`), and returns a `CompactModel` (`model.py`).
`checkpoint.py` makes a training resumable.
"""
