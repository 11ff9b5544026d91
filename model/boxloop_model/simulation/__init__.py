"""Simulates the active-learning loop on a data set that is already labeled, in order to compare strategies."""
