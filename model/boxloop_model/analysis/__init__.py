"""Read-only uses of models and features: the label audit, similarity search and the learning curve."""
