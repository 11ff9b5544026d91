"""The quick detector's trainable heads."""
