"""Every attack against TDML's judge, beside plain averaging, top-k and the paper's detector.

    python benchmarks/robustness.py
    python benchmarks/robustness.py --resume   # measure only the parts that --results lacks
    python benchmarks/robustness.py --one-segment   # only TDML, against one forged segment

Results go to a file for each part, as they come. Exits with status 1 if a check fails.
benchmarks/README.md gives the method, and benchmarks/results/robustness.md the figures.
"""

import argparse
import gc
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.byzantine import audits, screening
from benchmarks.byzantine.baselines import Mean, Paper, PlainLoop, TopK
from benchmarks.byzantine.checks import check_all, check_one_segment
from benchmarks.byzantine.league import ATTACKS, ONE_SEGMENT, Defence, Run, Tdml
from benchmarks.byzantine.scenario import SPLITS, Scenario, Setting
from benchmarks.byzantine.tables import Result, print_harm, print_tables
from tdml.core import decode, encode
from tdml.proof.profile import pin_numerics

HOSTILE_BY_SEED = {0: (3, 6), 1: (3,), 2: (3,)}

Part = Callable[[], Iterator[Result]]


SETTINGS = {f"{split}-{seed}": Setting(split, seed) for seed in HOSTILE_BY_SEED for split in SPLITS}


def play(defences: Sequence[Defence], seed: int, names: Sequence[str] = ATTACKS) -> Iterator[Run]:
    attacks = [(attack, hostile) for hostile in HOSTILE_BY_SEED[seed] for attack in names]
    for attack, hostile in [(None, 0), *attacks]:
        yield from (defence.play(attack, hostile) for defence in defences)


def judged(setting: Setting, attacks: Sequence[str] = ATTACKS) -> Iterator[Result]:
    yield from play([Tdml(Scenario(setting))], setting.seed, attacks)


def unjudged(kinds: Sequence[type[Mean]], setting: Setting) -> Iterator[Result]:
    scenario = Scenario(setting)
    loop = PlainLoop(scenario)
    loop.check()
    yield from play([kind(scenario, loop) for kind in kinds], setting.seed)


def audited() -> Iterator[Result]:
    yield from audits.by_draw(Scenario(Setting(SPLITS[0], 0)))
    for split in SPLITS:
        scenario = Scenario(Setting(split, 0), audit_rate=1)
        for hostile in HOSTILE_BY_SEED[0]:
            yield from audits.in_full(scenario, hostile)


def screened() -> Iterator[Result]:
    with screening.other_machine() as child:
        for split in SPLITS:
            yield from screening.screen(Setting(split, 0), child)


def parts() -> dict[str, Part]:
    found: dict[str, Part] = {f"tdml-{name}": partial(judged, s) for name, s in SETTINGS.items()}
    found |= {"audits": audited, "screening": screened}
    for name, setting in SETTINGS.items():
        found[f"mean-{name}"] = partial(unjudged, [Mean], setting)
        found[f"ranked-{name}"] = partial(unjudged, [TopK, Paper], setting)
    return found


def one_segment_parts() -> dict[str, Part]:
    return {f"one-segment-{n}": partial(judged, s, ONE_SEGMENT) for n, s in SETTINGS.items()}


def measure(part: Part, path: Path) -> None:
    began, unfinished = time.process_time(), path.with_suffix(".unfinished")
    with unfinished.open("wb", buffering=0) as file:
        for result in part():
            file.write(encode(result) + b"\n")
    unfinished.replace(path)
    gc.collect()  # a scenario and its caches refer to each other, and hold a gigabyte
    print(f"{path.stem}: {time.process_time() - began:.0f} CPU seconds", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = Path(tempfile.gettempdir(), "tdml-robustness")
    parser.add_argument("--results", type=Path, default=default, help="default: %(default)s")
    parser.add_argument("--resume", action="store_true", help="keep the parts that are there")
    parser.add_argument(
        "--one-segment", action="store_true", help="only TDML, against one forged segment"
    )
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    pin_numerics(1)
    results: list[Result] = []
    for name, part in (one_segment_parts() if options.one_segment else parts()).items():
        path = options.results / f"{name}.jsonl"
        if not (options.resume and path.exists()):
            measure(part, path)
        results += [decode(line, Result) for line in path.read_bytes().splitlines()]
    (print_harm if options.one_segment else print_tables)(results)
    checks = (check_one_segment if options.one_segment else check_all)(results)
    print("\n## Checks\n")
    for check in checks:
        print(f"- {'ok' if check.passed else 'FAILED'}: {check.claim} ({check.found})")
    return int(not all(check.passed for check in checks))


if __name__ == "__main__":
    sys.exit(main())
