"""Chooses machines and cuts, so that every stage fits and the slowest is as fast as it can be."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from tdml.core import JobError, Record
from tdml.core.units import format_bytes
from tdml.graph.ir import StateTensor
from tdml.graph.planning.costs import Block
from tdml.graph.planning.memory import needs_by_span

BPS = 10_000

# Teams of machines followed at each depth. Up to ten machines, that is all of them.
_BEAM = 252


class Machine(Record, frozen=True):
    memory_bytes: int
    gflops: float


class PlannedStage(Record, frozen=True):
    """Nodes `[start, stop)` on `machines[machine]`, for `share_bps` of the pipeline's work."""

    machine: int
    start: int
    stop: int
    first_layer: str
    last_layer: str
    memory_bytes: int
    flops: int
    share_bps: int


class Plan(Record, frozen=True):
    stages: tuple[PlannedStage, ...]


def plan_stages(
    blocks: Sequence[Block],
    tensors: Sequence[StateTensor],
    machines: Sequence[Machine],
    *,
    stages: int | None,
    micro_batches: int,
    optimizer_slots: int,
    required: Sequence[int] = (),
) -> Plan:
    """The best plan with `stages` stages or, if that is None, with the fewest that fit.

    Earlier machines win ties, and those in `required` are always used. A plan that shows raw rows
    to a middle stage is taken only if no other fits. Raises `JobError` if none does.
    """
    planner = _Planner(blocks, tensors, micro_batches, optimizer_slots)
    fewest = max(len(set(required)), 1) if stages is None else stages
    _check_request(len(blocks), machines, fewest, required)
    counts = range(fewest, (stages or min(len(blocks), len(machines))) + 1)
    for count in counts:
        for discreet in (True, False) if count > 2 else (False,):
            if route := _Search(planner, machines, count, required, discreet).fastest():
                return planner.describe(route)
    raise JobError(planner.explain(machines, counts[-1], bool(required)))


def _check_request(
    blocks: int, machines: Sequence[Machine], stages: int, required: Sequence[int]
) -> None:
    if not 1 <= stages <= blocks:
        raise JobError(
            f"Cannot cut the model into {stages} stages: it has {blocks} parts that can run "
            f"apart. Choose stages between 1 and {blocks}."
        )
    if stages > len(machines):
        raise JobError(
            f"Cannot run {_stages(stages)} on {len(machines)} trainers: each stage needs its own. "
            "Lower stages, or wait for more trainers."
        )
    if len(set(required)) > stages or not all(0 <= index < len(machines) for index in required):
        raise JobError(
            f"Cannot seat trainers {list(required)} of {len(machines)} in {_stages(stages)}."
        )
    if not all(0 < machine.gflops < math.inf for machine in machines):
        raise JobError("Every trainer must declare a positive, finite speed.")


def split_shares(work: Sequence[int]) -> tuple[int, ...]:
    """Basis points in proportion to `work`, at least one each, which add up to exactly 10,000."""
    shares = [1 + (BPS - len(work)) * part // sum(work) for part in work]
    shares[work.index(max(work))] += BPS - sum(shares)
    return tuple(shares)


_Route = list[tuple[int, int, int]]
"""Each stage's machine, first block, and last block plus one."""


class _Planner:
    def __init__(
        self, blocks: Sequence[Block], tensors: Sequence[StateTensor], micro: int, slots: int
    ) -> None:
        self.blocks, self.micro_batches = blocks, micro
        self.needs = needs_by_span(blocks, tensors, slots)
        self.flops_before = [0, *accumulate(max(block.flops, 1) for block in blocks)]

    def memory_bytes(self, start: int, stop: int, stages_left: int, split: int = 1) -> int:
        """Under one-forward-one-backward, a stage holds a micro-batch for each stage from it on."""
        in_flight = min(self.micro_batches * split, stages_left)
        return self.needs[start, stop].total_bytes(in_flight, 1 / split)

    def describe(self, route: _Route) -> Plan:
        flops = [self.flops_before[stop] - self.flops_before[start] for _, start, stop in route]
        shares = split_shares(flops)
        stages = (
            PlannedStage(
                machine=machine,
                start=self.blocks[start - 1].stop if start else 0,
                stop=self.blocks[stop - 1].stop,
                first_layer=self.blocks[start].layer,
                last_layer=self.blocks[stop - 1].last_layer or self.blocks[stop - 1].layer,
                memory_bytes=self.memory_bytes(start, stop, len(route) - place),
                flops=flops[place],
                share_bps=shares[place],
            )
            for place, (machine, start, stop) in enumerate(route)
        )
        return Plan(tuple(stages))

    def _least_peaks(self, most: int, split: int = 1) -> Iterator[float]:
        """For 1 to `most` stages, the largest stage's memory in the split that makes it least."""
        end = len(self.blocks)
        peaks = [math.inf] * end + [0]
        for left in range(1, most + 1):
            peaks = [
                min(
                    max(self.memory_bytes(start, stop, left, split), peaks[stop])
                    for stop in range(start + 1, end + 1)
                )
                for start in range(end)
            ] + [math.inf]
            yield peaks[0]

    def explain(self, machines: Sequence[Machine], count: int, required: bool) -> str:
        offers = sorted((machine.memory_bytes for machine in machines), reverse=True)
        peaks = list(self._least_peaks(len(self.blocks)))
        peak = int(peaks[count - 1])
        stages, need = _stages(count), format_bytes(peak)
        cause = f"Cannot fit the model in {stages}: its best split needs {need} in one stage"
        if peak <= offers[0]:
            return (
                f"{cause}, and the {'trainers' if required else f'{count} largest trainers'} offer "
                f"{', '.join(map(format_bytes, offers if required else offers[:count]))}. "
                f"Find {count} trainers with {need} each, or raise stages."
            )
        enough = [n for n, least in enumerate(peaks, 1) if n > count and least <= offers[0]]
        ways = [f"stages to {enough[0]}"] if enough else []
        for split in (2, 4, 8, 16):
            if list(self._least_peaks(count, split))[-1] <= offers[0]:
                ways.append(f"micro_batches to {self.micro_batches * split}")
                break
        staging = 'Try stages="auto", or find' if len(self.blocks) == 1 else "Find"
        way_out = f"Raise {', or '.join(ways)}" if ways else f"{staging} trainers with more memory"
        return f"{cause}, and the largest trainer offers {format_bytes(offers[0])}. {way_out}."


class _Search:
    """Bisects on the slowest stage's time. A set of block indices is the bits of an integer."""

    def __init__(
        self,
        planner: _Planner,
        machines: Sequence[Machine],
        count: int,
        required: Sequence[int],
        discreet: bool,
    ) -> None:
        self._planner, self._machines, self._count = planner, machines, count
        self._required = frozenset(required)
        self._end = len(planner.blocks)
        self._stops = _bits(
            stop for stop, b in enumerate(planner.blocks, 1) if not (discreet and b.exposes_rows)
        )
        self._fitting: dict[tuple[int, int, int], int] = {}
        # A team needs a machine only if it also has every earlier one that is no worse.
        self._betters = {
            index: frozenset(
                earlier
                for earlier, other in enumerate(machines[:index])
                if other.memory_bytes >= machine.memory_bytes and other.gflops >= machine.gflops
            )
            for index, machine in enumerate(machines)
        }
        self._candidates = [
            index
            for index in range(len(machines))
            if index in self._required or len(self._betters[index]) < count
        ]

    def fastest(self) -> _Route | None:
        if not self._order(math.inf):
            return None
        before = self._planner.flops_before
        spans = {before[stop] - before[start] for start, stop in self._planner.needs}
        speeds = {self._machines[index].gflops for index in self._candidates}
        times = sorted({flops / speed for flops in spans for speed in speeds})
        least = bisect_left(times, True, key=lambda time: bool(self._order(time)))
        return self._evened(self._order(times[least]), times[least])

    def _evened(self, order: list[int], time: float) -> _Route:
        """Of the cuts that keep within `time`, the most even, and then the narrowest."""
        before, blocks = self._planner.flops_before, self._planner.blocks
        best: dict[int, tuple[float, int, _Route]] = {0: (0.0, 0, [])}
        for place, index in enumerate(order):
            machine, previous, best = self._machines[index], best, {}
            for start, (spread, sent_bytes, route) in previous.items():
                for stop in _members(self._stops_from(machine, start, len(order) - place, time)):
                    option = (
                        spread + (before[stop] - before[start]) ** 2 / machine.gflops,
                        sent_bytes + blocks[stop - 1].crossing_bytes,
                        [*route, (index, start, stop)],
                    )
                    best[stop] = min(best.get(stop, option), option)
        return best[self._end][2]

    def _stops_from(self, machine: Machine, start: int, stages_left: int, time: float) -> int:
        """Where a stage that begins at `start` can end, within the memory and the time."""
        key = (machine.memory_bytes, start, min(stages_left, self._planner.micro_batches))
        if key not in self._fitting:
            self._fitting[key] = self._stops & _bits(
                stop
                for stop in range(start + 1, self._end + 1)
                if self._planner.memory_bytes(start, stop, stages_left) <= machine.memory_bytes
            )
        before = self._planner.flops_before
        late = bisect_right(before, time, key=lambda done: (done - before[start]) / machine.gflops)
        return self._fitting[key] & ((1 << late) - 1)

    def _order(self, time: float) -> list[int]:
        """Machines that can, in this order, each run a stage within `time`; empty if none can."""
        # For each number of stages: the blocks at which each team of machines can have stopped.
        depths: list[dict[frozenset[int], int]] = [{frozenset(): 1}]
        for left in range(self._count, 0, -1):
            depths.append(self._extend(depths[-1], left, time))
        teams = [team for team, stops in depths[-1].items() if stops >> self._end]
        if not teams:
            return []
        team, stop, order = min(teams, key=sorted), self._end, []
        for left, depth in enumerate(reversed(depths[:-1]), 1):
            index, start = max(
                (index, start)
                for index in team
                for start in _members(depth.get(team - {index}, 0) & ((1 << stop) - 1))
                if self._stops_from(self._machines[index], start, left, time) >> stop & 1
            )
            order.append(index)
            team, stop = team - {index}, start
        return order[::-1]

    def _extend(
        self, teams: dict[frozenset[int], int], left: int, time: float
    ) -> dict[frozenset[int], int]:
        onward: dict[tuple[Machine, int], int] = {}
        extended: dict[frozenset[int], int] = {}
        room = (1 << (self._end - left + 2)) - 1
        for team, starts in teams.items():
            for index in self._choices(team, left):
                machine = self._machines[index]
                if (machine, starts) not in onward:
                    onward[machine, starts] = 0
                    for start in _members(starts):
                        onward[machine, starts] |= self._stops_from(machine, start, left, time)
                if stops := onward[machine, starts] & room:
                    extended[team | {index}] = extended.get(team | {index}, 0) | stops
        return dict(heapq.nlargest(_BEAM, extended.items(), key=lambda item: item[1]))

    def _choices(self, team: frozenset[int], left: int) -> Iterator[int]:
        owed = self._required.union(*(self._betters[index] for index in team - self._required))
        for index in self._candidates:
            betters = frozenset() if index in self._required else self._betters[index]
            if (
                index not in team
                and len((owed | betters) - team - {index}) < left
                and all(self._machines[other] != self._machines[index] for other in betters - team)
            ):
                yield index


def _bits(members: Iterator[int]) -> int:
    return sum(1 << member for member in members)


def _members(bits: int) -> Iterator[int]:
    return (member for member in range(bits.bit_length()) if bits >> member & 1)


def _stages(count: int) -> str:
    return "1 stage" if count == 1 else f"{count} stages"
