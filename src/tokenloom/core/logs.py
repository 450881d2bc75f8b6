"""Logging for the processes that Tokenloom owns. As a library it leaves logging to the application."""

import datetime
import json
import logging
from typing import Literal

LogFormat = Literal["plain", "text", "json"]


class _Formatter(logging.Formatter):
    """Plain is the message alone. Text and JSON add the time, the level and any `request_id` given as an extra."""

    def __init__(self, log_format: LogFormat) -> None:
        super().__init__()
        self.log_format = log_format

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)  # with any traceback
        if self.log_format == "plain":
            return message
        time = datetime.datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        request_id = getattr(record, "request_id", None)
        if self.log_format == "json":
            return json.dumps({"time": time, "level": record.levelname, "request_id": request_id, "message": message})
        return " ".join([time, record.levelname, *([f"[{request_id}]"] if request_id else []), message])


def log_to_stderr(level: int = logging.INFO, log_format: LogFormat = "plain") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format))
    for name, least in [("tokenloom", level), ("uvicorn", max(level, logging.ERROR))]:
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(least)
        logger.propagate = False


def current_log_format() -> LogFormat:
    """For a child process, which writes to the same stream."""
    formatters = [handler.formatter for handler in logging.getLogger("tokenloom").handlers]
    return next((formatter.log_format for formatter in formatters if isinstance(formatter, _Formatter)), "plain")
