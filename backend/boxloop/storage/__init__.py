"""The data directory, and every stored format of the backend."""
