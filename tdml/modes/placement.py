"""What a seat does in each mode: whether it computes, on which rows, and with which weights."""

from collections.abc import Sequence

from tdml.proof.probe import Probe
from tdml.protocol.state import AppealState, JobState, Seat
from tdml.protocol.terms import Role, Terms
from tdml.training.spec import Cuts, JobSpec


def computes(terms: Terms, seat: Seat) -> bool:
    return seat.role is Role.TRAINER or terms.servers_commit


def rank_of(spec: JobSpec, seat: Seat) -> int:
    """The number by which a seat's peers know it.

    In gradient mode, a pipeline on the chain is a server and the trainers that it hired. Trainers
    are dealt to the servers in turn, and all of them talk to all the servers.
    """
    if spec.sharing is None:
        return seat.stage
    if seat.role is Role.SERVER:
        return spec.sharing.trainers + seat.pipeline
    return seat.pipeline + spec.sharing.servers * seat.stage


def trainers_due(spec: JobSpec, stages: int | None, pipeline: int) -> int | None:
    """How many trainers a pipeline takes, or None for the fewest that fit."""
    return (
        len(range(pipeline, spec.sharing.trainers, spec.sharing.servers))
        if spec.sharing
        else stages
    )


def shards_of(spec: JobSpec, seat: Seat, present: Sequence[int] = ()) -> tuple[int, ...]:
    """The shards that a seat works on, in a round with the pipelines `present`."""
    if spec.federated or seat.role is Role.SERVER:
        return ()
    if spec.sharing:
        return spec.sharing.shards_of(rank_of(spec, seat))
    if spec.maps and seat.pipeline in present:  # no row may be left out, whoever is missing
        orphans = [shard for shard in range(len(spec.shards)) if shard not in present]
        return (seat.pipeline, *orphans[present.index(seat.pipeline) :: len(present)])
    return (seat.pipeline,)


def readable_shards(
    spec: JobSpec, seat: Seat, cuts: Cuts, present: Sequence[int] = ()
) -> tuple[int, ...]:
    """A middle stage sees no rows."""
    middle = spec.sharing is None and 0 < seat.stage < len(cuts) - 1
    return () if middle else shards_of(spec, seat, present)


def disputed_shards(spec: JobSpec, job: JobState, appeal: AppealState) -> tuple[int, ...]:
    """What a panel must see to replay a seat. In gradient mode its inputs need every shard."""
    attempt = job.attempt(appeal.round, appeal.attempt)
    if attempt is None or not (seat := attempt.seat(appeal.subject or "")):
        return ()
    if spec.sharing:
        return tuple(range(len(spec.shards)))
    return shards_of(spec, seat, [each.index for each in attempt.pipelines])


def readable_parts(spec: JobSpec, seat: Seat, cuts: Cuts) -> list[int]:
    return list(range(len(spec.parts))) if spec.sharing else spec.held_parts(cuts, seat.stage)


def probe_of(spec: JobSpec, seat: Seat, cuts: Cuts) -> Probe:
    if spec.sharing:
        return Probe.of(spec, range(len(spec.shards)), cuts[:1], 0)
    shards = range(len(spec.shards)) if spec.maps or spec.federated else [seat.pipeline]
    return Probe.of(spec, shards, cuts, seat.stage)
