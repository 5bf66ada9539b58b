"""Runs each model as a job of two stages, and compares its weights with a plain loop's.

`python -m benchmarks.model_sweep` tries them all. Name some, or the groups `nn`, `distributions`
and `transformers`, to try only those.
"""

import argparse
import sys
import time
import traceback
import warnings
from collections import Counter

import torch

from benchmarks.model_sweep.architectures import ARCHITECTURES
from benchmarks.model_sweep.check import check
from benchmarks.model_sweep.distributions import DISTRIBUTIONS
from benchmarks.model_sweep.nn_modules import MODULES
from tdml.core import JobError

GROUPS = {"nn": MODULES, "distributions": DISTRIBUTIONS, "transformers": ARCHITECTURES}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(GROUPS))
    parser.add_argument("--traceback", action="store_true", help="show where each failure arose")
    parser.add_argument("--arithmetic", choices=("native", "portable"), default="native")
    options = parser.parse_args()
    every = {name: make for group in GROUPS.values() for name, make in group.items()}
    names = [name for given in options.names for name in GROUPS.get(given, [given])]
    if unknown := [name for name in names if name not in every]:
        parser.error(f"no such model: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    outcomes = Counter[str]()
    for name in names:
        started = time.monotonic()
        torch.manual_seed(0)
        try:
            outcome, detail = "works", check(every[name](), options.arithmetic)
        except Exception as error:
            outcome = "refused" if isinstance(error, JobError) else "FAILS"
            detail = str(error) if outcome == "refused" else repr(error)[:300]
            if options.traceback:
                traceback.print_exc()
        outcomes[outcome] += 1
        print(f"{name:32} {outcome:8}{time.monotonic() - started:4.0f} s  {detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return bool(outcomes["FAILS"])


if __name__ == "__main__":
    sys.exit(main())
