"""The scan: the cheap first stage of ranking a pool that exceeds the candidate pool. It runs on idle workers.

A cycle only requests it (`plan.py`). A scan job (`job.py`) gives chunks of tasks an embedding (`chunks.py`), and
replaces the weakest candidates by the most promising scanned tasks (`rounds.py`).
"""
