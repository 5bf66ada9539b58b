"""The words that choose one of a job's rounds, in `keep` and in `fetch(round=)`."""

import math
import re
from collections.abc import Sequence

from tdml.core import TdmlError
from tdml_client.results import Round

_WORDS = '"last", "best" for the lowest validation loss, or "max:NAME" or "min:NAME" for a metric'


def check_choice(setting: str, choice: object) -> None:
    if not isinstance(choice, str) or not re.fullmatch(r"last|best|(max|min):.+", choice):
        number = "a round's number, " * (setting == "round")
        raise TdmlError(f"{setting} is {repr(choice)[:80]}. Give {number}{_WORDS}.")


def metric_named_by(choice: str) -> str | None:
    return choice.partition(":")[2] or None


def best_of(rounds: Sequence[Round], choice: str) -> int | None:
    """The earliest of the best, or None if no round has a value to compare."""
    name, sign = metric_named_by(choice), -1 if choice.startswith("max:") else 1
    values = {each.number: each.metrics.get(name) if name else each.loss for each in rounds}
    ranked = [(sign * v, n) for n, v in values.items() if v is not None and not math.isnan(v)]
    return min(ranked)[1] if ranked else None
