"""DiLoCo on Hivemind's averager, with emulated compute, and each peer behind a slow link.

It runs in Hivemind's environment, and takes what `slow_links` takes. Pseudo-gradients travel in
8 bits, and each round's group is found while the round computes, as `hivemind.Optimizer` does.
"""

import contextlib
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.speed.emulation import Notes
from benchmarks.speed.throttle import Links, Throttle
from benchmarks.speed.workload import Workload, finish

_MODULE = "benchmarks.speed.contenders.hivemind_peer"


def _stop(peer: subprocess.Popen[str]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(peer.pid).children(recursive=True), peer]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _check_means(folder: Path, round: int) -> None:
    """Hivemind leaves out whatever fails to arrive, and still calls the round a success."""
    first, *others = (json.loads(path.read_text()) for path in folder.glob(f"mean-{round}-*"))
    if any(math.dist(first, other) > 0.1 * math.hypot(*first) for other in others):
        raise SystemExit(f"The peers did not reach one mean in round {round}.")


def main(workload: Workload, seconds: float, round_trip_seconds: float) -> None:
    links, peers = Links(), []
    throttles = [Throttle(links, slow_listener=True) for _ in range(workload.pipelines)]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        notes = Notes(Path(folder, "notes"))
        for number, each in enumerate(throttles):
            own = str(number), each.target, each.endpoint, folder
            peers.append(subprocess.Popen([sys.executable, "-m", _MODULE, *sys.argv[1:3], *own]))
            stack.callback(_stop, peers[-1])

        def await_start(round: int) -> int:
            """Returns the bytes that have crossed the links."""
            while notes.begun(round) < workload.pipelines:
                if any(peer.poll() is not None for peer in peers):
                    raise SystemExit(f"A peer has ended before round {round}.")
                time.sleep(0.1)
            return sum(each.sent_bytes + each.fetched_bytes for each in throttles)

        await_start(1)
        links.bits_per_second = workload.link_bits_per_second
        links.round_trip_seconds = round_trip_seconds
        before, after = await_start(2), await_start(workload.rounds)
        _check_means(Path(folder), workload.rounds - 1)
        sent_bytes = (after - before) / workload.pipelines / (workload.rounds - 2)
        finish(sent_bytes=sent_bytes, **notes.waits(workload.rounds, seconds))


if __name__ == "__main__":
    main(Workload.from_command_line(), float(sys.argv[2]), float(sys.argv[3]))
