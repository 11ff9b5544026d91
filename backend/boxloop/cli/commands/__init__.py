"""The commands and their options. Each imports its own dependencies, so that --help and `status` start quickly.

Command names, option names and argument metavars are public. They are stated explicitly wherever they differ from the
Python name, from which Typer would derive them.
"""
