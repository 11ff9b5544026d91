"""Caching, files, hashing and progress reporting."""
