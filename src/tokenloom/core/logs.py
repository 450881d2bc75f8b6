"""Logging for the processes that Tokenloom owns. As a library it leaves logging to the application."""

import logging


def log_to_stderr(level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(message)s"))
    logger = logging.getLogger("tokenloom")
    logger.handlers = [handler]
    logger.setLevel(level)
    logger.propagate = False
