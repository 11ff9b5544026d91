"""The output callback of the commands."""

from collections.abc import Callable

Echo = Callable[[str], None]
"""Prints one message to the user. The command line passes `typer.echo`."""
