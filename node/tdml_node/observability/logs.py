"""A daemon's log: one entry to a line, whatever text a peer has put into it."""

import json
import logging
from datetime import UTC, datetime

from tdml.core.text import printable


def configure(level: str = "info", *, as_json: bool = False) -> None:
    """Send every log record and warning of this process to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    # Only our own: at DEBUG, the HTTP client would log the RPC URL with the API key in it.
    for package in ("tdml", "tdml_node"):
        logging.getLogger(package).setLevel(level.upper())


class TextFormatter(logging.Formatter):
    """Only an entry starts at the margin: a traceback is indented under its own."""

    def format(self, record: logging.LogRecord) -> str:
        lines = [f"{_time(record)} {record.levelname} {record.getMessage()}"]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n  | ".join(printable(line, spell_out=True) for line in lines)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def _time(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
