import json
import logging

from tdml_node.observability.logs import JsonFormatter, TextFormatter

FORGERY = "no\r\n2030-01-01T00:00:00.000Z INFO Paid.\x1b[2K\u2028\x85\u202e é"


def entry():
    error = ValueError(FORGERY)
    failure = (ValueError, error, None)
    return logging.LogRecord("tdml", logging.WARNING, "", 0, "It said: %s", (FORGERY,), failure)


def test_a_peers_text_cannot_start_a_line_or_drive_a_terminal():
    first, *rest = TextFormatter().format(entry()).splitlines()
    assert first.endswith(
        r"WARNING It said: no\r\n2030-01-01T00:00:00.000Z INFO Paid.\x1b[2K\u2028\x85\u202e é"
    )
    assert rest
    assert all(line.startswith("  | ") and line.isprintable() for line in rest)


def test_a_json_entry_is_one_line_that_keeps_the_text():
    (line,) = JsonFormatter().format(entry()).splitlines()
    parsed = json.loads(line)
    assert (parsed["level"], parsed["message"]) == ("warning", f"It said: {FORGERY}")
    assert FORGERY in parsed["traceback"]
