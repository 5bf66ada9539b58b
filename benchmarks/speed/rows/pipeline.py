"""A transformer in two stages, against PyTorch's own pipelining. Audits count against TDML."""

from functools import partial

from benchmarks.speed import harness
from benchmarks.speed.models import CONTEXT
from benchmarks.speed.outcomes import Figure, Outcome, median, take_turns
from benchmarks.speed.workload import Workload

_TRANSFORMER = Workload(
    "transformer", 2, steps_per_round=20, batch_size=32, pipelines=1, stages=2, micro_batches=8
)


def measure(repeats: int) -> Outcome:
    runs = take_turns(
        repeats,
        partial(harness.run, "local_network", _TRANSFORMER),
        partial(harness.run, "gloo_pipeline", _TRANSFORMER),
    )
    tokens = _TRANSFORMER.rows * CONTEXT
    ours, theirs = (median(each, lambda t: tokens / t.warm_round.seconds) for each in runs)
    our_cpu, their_cpu = (median(each, lambda t: t.warm_round.cpu_seconds) for each in runs)
    figures = [
        Figure("Tokens a second, TDML", ours, ""),
        Figure("Tokens a second, torch.distributed.pipelining", theirs, ""),
        Figure("  TDML / torch.distributed.pipelining", ours / theirs, "x"),
        Figure("CPU of a warm round, TDML", our_cpu, "s"),
        Figure("CPU of a warm round, torch.distributed.pipelining", their_cpu, "s"),
    ]
    return Outcome(figures, [run for each in runs for run in each])
