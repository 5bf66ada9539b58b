"""Fuzzes the graph loader under a memory cap: `python -m benchmarks.fuzz_graph --minutes 10`.

Each case is a small exported model with a few changes. The loader must refuse it with a
`FormatError` or accept it, in good time. An accepted case that is small enough is then run,
whole and cut: it may raise, but it may not crash the process or give different bits.
"""

import argparse
import multiprocessing
import random
import resource
import signal
import sys
import time
import warnings
from collections import Counter
from collections.abc import MutableSequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from tdml.core import FormatError, digest_of, encode
from tdml.core.tensors import TensorSpec, pack
from tdml.graph.ir import Column, Graph, Input, Node, Program, Result, StateTensor
from tdml.graph.planning.costs import Block
from tests.graph import chain, mutations, routers, zoo

MODELS = ("mlp", "cnn", "lstm", "regression", "regions", "encoder")
MEMORY_CAP_BYTES = 2**30
CASE_CPU_LIMIT_S = 5
RUNNABLE_BYTES = 2**24
RUNNABLE_FLOPS = 10**9
CASE, REFUSED, ACCEPTED, RAN = range(4)


def assorted_tensors() -> Program:
    """Next to no graph, but tensors of many kinds: a quick way into every kernel."""
    shapes = [(), (0,), (1,), (2,), (3,), (2, 2), (2, 3), (2, 0), (2, 2, 3), (2, 2, 3, 3)]
    specs = [TensorSpec("float32", shape) for shape in [*shapes, (2, 2, 2, 2, 2)]]
    specs += [TensorSpec("int64", shape) for shape in [(), (2,), (2, 2)]]
    specs += [TensorSpec(dtype, (2, 2)) for dtype in ("bool", "bfloat16")]
    tensors = [StateTensor(str(i), spec, "frozen", ()) for i, spec in enumerate(specs)]
    nodes = (Node("clone.default", {"self": Input("x")}), Node("sum.default", {"self": Result(0)}))
    graph = Graph(nodes, {"loss": Result(1)})
    return Program(graph, graph, tuple(tensors), (Column("x", TensorSpec("float32", (2,))),))


def make_case(seeds: list[bytes], number: int) -> bytes:
    draw = random.Random(number)
    # Small seeds come up more often, because their cases run sooner.
    (seed,) = draw.choices(seeds, [1 / len(seed) for seed in seeds])
    return mutations.mutate(seed, draw)


def synthetic(spec: TensorSpec, *leading: int) -> torch.Tensor:
    values = torch.rand((*leading, *spec.shape), generator=torch.Generator().manual_seed(0))
    return (3 * values).to(spec.torch_dtype)


def is_small(program: Program, measured: list[tuple[Block, ...]]) -> bool:
    blocks = [block for graph in measured for block in graph]
    size_bytes = sum(item.spec.size_bytes for item in (*program.tensors, *program.columns))
    size_bytes += sum(block.activation_bytes + block.working_bytes for block in blocks)
    return size_bytes < RUNNABLE_BYTES and sum(block.flops for block in blocks) < RUNNABLE_FLOPS


def run_digest(
    program: Program, graph: Graph, cuts: tuple[int, ...], gradients: bool
) -> str | None:
    state = {tensor.name: synthetic(tensor.spec) for tensor in program.tensors}
    batch = {column.name: synthetic(column.spec, mutations.ROWS) for column in program.columns}
    with suppress(Exception):
        result = chain.run(program, graph, state, batch, cuts)
        # Stages sum a shared weight's gradient in another order, so it is compared uncut only.
        tensors = result.outputs | result.buffers | (result.gradients if gradients else {})
        return digest_of(pack({name: tensor.detach() for name, tensor in tensors.items()}))
    return None


def try_case(data: bytes, counts: MutableSequence[int]) -> None:
    try:
        program, measured = mutations.load(data)
    except FormatError:
        counts[REFUSED] += 1
        return
    counts[ACCEPTED] += 1
    if not is_small(program, measured):
        return
    counts[RAN] += 1
    for graph in filter(None, (program.train, program.eval)):
        if run_digest(program, graph, (), True) != run_digest(program, graph, (), True):
            raise AssertionError("Two runs of one graph gave different bits.")
        if graph.cuts:
            whole, cut = (run_digest(program, graph, cuts, False) for cuts in ((), graph.cuts))
            if whole and cut and whole != cut:
                raise AssertionError("Cutting a graph changed its bits.")


def work(seeds: list[bytes], counts: MutableSequence[int], deadline: float) -> None:
    cap_bytes = psutil.Process().memory_info().data + MEMORY_CAP_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap_bytes, cap_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while time.monotonic() < deadline:
        signal.setitimer(signal.ITIMER_PROF, CASE_CPU_LIMIT_S)
        try_case(make_case(seeds, counts[CASE]), counts)
        counts[CASE] += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--first-case", type=int, default=0)
    parser.add_argument("--save", type=Path, help="a folder for the cases that fail")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    seeds = [encode(zoo.exported(name)[1]) for name in MODELS]
    seeds.append(encode(routers.mixture(routers.by_nonzero_skipping).export()[0]))
    seeds += [encode(assorted_tensors())] * len(MODELS)
    mutations.operator_names()
    context = multiprocessing.get_context("fork")
    counts = context.RawArray("q", [options.first_case, 0, 0, 0])
    failures: Counter[str] = Counter()
    deadline = time.monotonic() + 60 * options.minutes
    while time.monotonic() < deadline:
        worker = context.Process(target=work, args=(seeds, counts, deadline), daemon=True)
        worker.start()
        worker.join()
        if code := worker.exitcode:
            kind = signal.Signals(-code).name if code < 0 else "exception"
            failures[kind] += 1
            print(f"case {counts[CASE]}: {kind}", flush=True)
            if options.save:
                options.save.mkdir(parents=True, exist_ok=True)
                (options.save / f"{counts[CASE]}.json").write_bytes(make_case(seeds, counts[CASE]))
            counts[CASE] += 1
    print(
        f"{counts[CASE] - options.first_case:,} cases: {counts[REFUSED]:,} refused, "
        f"{counts[ACCEPTED]:,} accepted, {counts[RAN]:,} of them run. Failures: {dict(failures)}"
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
