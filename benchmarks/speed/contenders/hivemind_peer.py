"""One of Hivemind's peers.

After the workload and a round's seconds, it takes its number, the address that it binds, the one
that it announces, and the swarm's folder.
"""

import json
import sys
import time
from pathlib import Path

import hivemind  # type: ignore[import-not-found]
import torch
from hivemind.compression import Uniform8BitQuantization  # type: ignore[import-not-found]

from benchmarks.speed import models
from benchmarks.speed.emulation import Notes
from benchmarks.speed.workload import Workload

_SAMPLE_STRIDE = 10_007


def _join(number: int, bound: str, announced: str, folder: Path) -> hivemind.DHT:
    """The first peer leads the others in. Nothing looks for a router, a relay or a public swarm."""
    first = folder / "first"
    while number and not first.exists():
        time.sleep(0.05)
    host, announce = ("/ip4/{}/tcp/{}".format(*each.split(":")) for each in (bound, announced))
    dht = hivemind.DHT(
        initial_peers=[first.read_text()] if number else None,
        host_maddrs=[host],
        announce_maddrs=[announce],
        auto_nat=False,
        nat_port_map=False,
        use_relay=False,
        start=True,
    )
    if not number:
        (draft := folder / "draft").write_text(f"{announce}/p2p/{dht.peer_id}")
        draft.rename(first)
    return dht


def main(workload: Workload, seconds: float, number: int, dht: hivemind.DHT, notes: Notes) -> None:
    model, who = models.build_model(workload), str(number)
    shared = [each.detach().clone() for each in model.parameters()]
    inner = torch.optim.AdamW(model.parameters(), lr=workload.lr)
    outer = torch.optim.SGD(shared, lr=0.7, momentum=0.9, nesterov=True, fused=True)
    averager = hivemind.DecentralizedAverager(
        [torch.zeros_like(each) for each in shared],
        dht,
        start=True,
        prefix="diloco",
        target_group_size=workload.pipelines,
        min_group_size=workload.pipelines,
        compression=Uniform8BitQuantization(),
        allow_state_sharing=False,
    )
    for round in range(1, workload.rounds + 1):
        averaging = averager.step(require_trigger=True, wait=False)
        first = (round * workload.pipelines + number) * workload.shard_rows
        rows = models.load_rows(workload, first, workload.shard_rows)
        with notes.computing(who, round, seconds):
            for features, labels in zip(*(c.split(workload.batch_size) for c in rows), strict=True):
                inner.zero_grad()
                models.loss(model(features), labels).backward()
                inner.step()
        with averager.get_tensors() as changes, torch.no_grad():
            for change, start, end in zip(changes, shared, model.parameters(), strict=True):
                torch.sub(start, end, out=change)
        averaging.allow_allreduce()
        if len(averaging.result()) != workload.pipelines:
            raise SystemExit(f"A peer was left out of round {round}.")
        notes.add(who, "averaging")
        with averager.get_tensors() as changes, torch.no_grad():
            for start, change in zip(shared, changes, strict=True):
                start.grad = change
            outer.step()
            for start, weight in zip(shared, model.parameters(), strict=True):
                weight.copy_(start)
            sample = torch.cat([change.flatten()[::_SAMPLE_STRIDE] for change in changes])
        (notes.path.parent / f"mean-{round}-{number}").write_text(json.dumps(sample.tolist()))
        notes.add(who, "the outer step")


if __name__ == "__main__":
    number, folder = int(sys.argv[3]), Path(sys.argv[6])
    swarm = _join(number, sys.argv[4], sys.argv[5], folder)
    main(Workload.from_command_line(), float(sys.argv[2]), number, swarm, Notes(folder / "notes"))
