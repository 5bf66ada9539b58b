"""What a job's model lacks, because trainers were lost on the way."""

from collections.abc import Iterator
from dataclasses import dataclass

from tdml.modes import mode_of
from tdml.protocol.continuity import USABLE
from tdml.protocol.state import JobState
from tdml.protocol.terms import Role
from tdml.training.batching import shapes_at
from tdml.training.spec import JobSpec


@dataclass(frozen=True)
class Gaps:
    unread_rows: int
    unread_in: dict[int, list[int]]
    """By shard, the rounds in which no usable work was done on it."""
    restarted_in: dict[int, list[int]]
    """By pipeline, the rounds that it began with a fresh optimizer."""
    had_late_work: bool = False

    def __iter__(self) -> Iterator[str]:
        if self.unread_in:
            late = ", was late" * self.had_late_work
            yield (
                f"{self.unread_rows:,} rows that were due were not trained on, since their "
                f"pipeline was not staffed, was lost{late} or cheated: those of "
                f"{_listed('shard', self.unread_in)}."
            )
        if self.restarted_in:
            yield (
                "After a change of trainer or a missed round, the optimizer began afresh for "
                f"{_listed('pipeline', self.restarted_in)}."
            )


def gaps_in(job: JobState, spec: JobSpec, last_round: int) -> Gaps:
    placement, recipe = mode_of(spec).placement, spec.recipe
    rows, unread, restarted = 0, dict[int, list[int]](), dict[int, list[int]]()
    for attempt in job.history:
        if not (outcome := attempt.outcome) or not outcome.advanced or attempt.round > last_round:
            continue
        if attempt.undone:
            continue
        trainers = [seat for seat in attempt.seats if seat.role is Role.TRAINER]
        usable = [seat for seat in trainers if outcome.reasons[seat.address] in USABLE]
        read = {shard for seat in usable for shard in placement.shards(seat, attempt.pipelines)}
        for shard in sorted(set(range(len(spec.shards))) - read):
            steps = (
                shapes_at(recipe, spec.shards[shard], n) for n in recipe.steps_in(attempt.round)
            )
            rows += sum(shape.rows for shapes in steps for shape in shapes)
            unread.setdefault(shard, []).append(attempt.round)
        if recipe.carry_state and attempt.round > 1:
            for index in {s.pipeline for s in usable if s.address not in attempt.previous_updates}:
                restarted.setdefault(index, []).append(attempt.round)
    return Gaps(rows, unread, restarted, bool(job.late_history or job.open_late))


def _listed(kind: str, rounds: dict[int, list[int]]) -> str:
    return "; ".join(
        f"{kind} {number} in round {each[0]}"
        if len(each) == 1
        else f"{kind} {number} in {len(each)} rounds, from {each[0]} to {each[-1]}"
        for number, each in sorted(rounds.items())
    )
