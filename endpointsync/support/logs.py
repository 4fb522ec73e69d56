"""Writes the log to standard error, as one JSON object on each line.

The keyword arguments of `debug`, `info`, `warning` and `exception` become fields of that object.
"""

import contextlib
import json
import logging
import queue
import sys
import threading
import time
from datetime import UTC, datetime

_logger = logging.getLogger("endpointsync")
_encode = json.JSONEncoder(default=str).encode
_unwritten = queue.Queue[str](maxsize=1000)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return _encode(line)  # The encoder escapes everything that is not printable ASCII.


class _DroppingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            _unwritten.put_nowait(self.format(record) + "\n")


def _write_lines() -> None:
    while True:
        line = _unwritten.get()
        with contextlib.suppress(OSError):
            sys.stderr.write(line)  # Standard error is line-buffered, so this needs no flush.
        _unwritten.task_done()


def configure() -> None:
    """Sets up the JSON log. Libraries stay at the warning level, because below it some of them log
    credentials."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    # This saves the search for each line's caller, which we never print. The logging HOWTO
    # recommends it.
    logging._srcfile = None
    set_level("info")


def never_block() -> None:
    """Moves the writing to a thread, so that a full pipe on standard error cannot stop the sidecar.
    While nobody reads that pipe, lines are queued, and those that do not fit are dropped."""
    handler = _DroppingHandler()
    handler.setFormatter(_Formatter())
    threading.Thread(target=_write_lines, daemon=True).start()
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)


def flush(seconds: float) -> None:
    """Waits up to `seconds` for the thread of `never_block` to write the queued lines."""
    deadline = time.monotonic() + seconds
    while _unwritten.unfinished_tasks and time.monotonic() < deadline:
        time.sleep(0.005)


def set_level(level: str) -> None:
    _logger.setLevel(level.upper())


def debug(message: str, **fields: object) -> None:
    _logger.debug(message, extra={"fields": fields})


def info(message: str, **fields: object) -> None:
    _logger.info(message, extra={"fields": fields})


def warning(message: str, **fields: object) -> None:
    _logger.warning(message, extra={"fields": fields})


def exception(message: str, **fields: object) -> None:
    _logger.exception(message, extra={"fields": fields})
