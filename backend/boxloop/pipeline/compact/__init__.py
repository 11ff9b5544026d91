"""A project's compact model, which the version in use teaches.

`training.py` is the resumable training, which `boxloop export --compact` runs too. `idle_job.py` decides when it runs
in the background.
"""
