"""Configures logging, in the same format for the server and its workers."""

import logging


def configure_logging(level: str) -> None:
    """Log boxloop's messages from `level` upward.

    Libraries stay at WARNING, because at lower levels they log URLs, which can contain signatures.
    """
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T")
    logging.getLogger("boxloop").setLevel(level)
