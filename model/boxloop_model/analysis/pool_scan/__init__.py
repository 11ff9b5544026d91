"""The cheap first stage of ranking a pool that is too large for the strategy.

`embedder.py` gives every image an embedding, and needs torch. `selection.py` scores those embeddings, and selects the
images that the strategy assesses next.
"""
