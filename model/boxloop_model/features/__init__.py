"""Frozen pretrained networks, and the cache of their features. Nothing here depends on labels."""
