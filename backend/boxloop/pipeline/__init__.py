"""The steps of a project's cycle, one per module. cycle.py runs them: sync, train, promote, rank, publish."""
