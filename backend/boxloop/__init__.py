"""An active-learning backend for Label Studio."""
