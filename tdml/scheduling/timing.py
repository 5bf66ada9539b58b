"""How long work takes, as estimated from a job's notice and as the chain's history shows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import median_low

from tdml.protocol.metadata import Hardware, Workload, Workloads, notice_of
from tdml.protocol.state import AttemptState, JobState
from tdml.protocol.terms import Role, Terms
from tdml.wallet import Address

CORE_GFLOPS, CARD_GFLOPS = 50.0, 10_000.0
"""The speeds that a node declares, unless its operator gives one."""
LINK_BYTES_PER_SECOND = 50e6
CALL_SECONDS = 1e-5
EFFICIENCY = 0.5
"""The part of a machine's declared speed that a whole model reaches."""
LONGEST_WORK_SECONDS = 25 * 24 * 3600
"""No margin takes a deadline beyond this, since nodes refuse one of over 30 days."""
RECALLED_JOBS, RECALLED_SECONDS = 64, 7 * 24 * 3600
_RECALLED_ATTEMPTS = 8
_SLOWEST_GFLOPS, _MOST_CORES = 5.0, 8


def seconds_for(work: Workload, gflops: float = CORE_GFLOPS) -> float:
    arithmetic = work.flops / (gflops * 1e9 * EFFICIENCY)
    return arithmetic + work.calls * CALL_SECONDS + work.bytes / LINK_BYTES_PER_SECOND


def round_seconds(work: Workload, terms: Terms, gflops: float = CORE_GFLOPS) -> float:
    """For a pipeline's trainers. Stages wait for each other, and whole copies work side by side."""
    return seconds_for(work, gflops) / (terms.max_trainers if terms.servers_commit else 1)


def credible_gflops(hardware: Hardware) -> float:
    """The declared speed, within what its kind of device can do. Nobody has checked it."""
    most = CORE_GFLOPS * _MOST_CORES if hardware.device == "cpu" else CARD_GFLOPS
    return min(max(hardware.gflops, _SLOWEST_GFLOPS), most)


def generous(seconds: float) -> float:
    """A deadline for work of that estimate. Short estimates are the least reliable."""
    return min(20 * seconds, 1800 + 5 * seconds)


def deadline_for(seconds: float) -> int:
    """For work that costs a bond if it is not finished."""
    return math.ceil(min(generous(seconds), max(LONGEST_WORK_SECONDS, seconds)))


def judging_deadline(work: Workloads, replays: int, gflops: float) -> int:
    """For the audits that are drawn, or for so many pipelines' rounds that seats can have replayed
    in full, as by making themselves suspects."""
    in_full = replays * (seconds_for(work.trainers, gflops) + seconds_for(work.server, gflops))
    drawn = deadline_for(seconds_for(work.validator, gflops))
    return max(drawn, math.ceil(min(in_full, LONGEST_WORK_SECONDS)))


def latency_seconds(min_timeout: int) -> float:
    """About what a round spends on the chain: four blocks, and the floor is 25."""
    return max(4.0, min_timeout / 6)


def measured_paces(jobs: Iterable[JobState], before: int, latency: float) -> dict[Address, int]:
    """For each trainer, how often its time doubles that of one core: 1 is half as fast.

    It is the median of its last attempts before that time. An attempt that took no longer than
    the chain's own `latency` shows no speed, and a trainer with mostly those is left out.
    """
    samples = defaultdict[Address, list[float]](list)
    for job in jobs:
        if (notice := notice_of(job)) is None or notice.work is None or notice.service:
            continue
        expected = round_seconds(notice.work.trainers, job.terms) + latency
        for attempt in _closed_between(job, before - RECALLED_SECONDS, before):
            for address, seconds in _times(attempt):
                spent = seconds + _head_start(job, attempt, address)
                pace = math.log2(spent / expected) if seconds > latency else -math.inf
                samples[address].append(pace)
    medians = {a: median_low(paces[-_RECALLED_ATTEMPTS:]) for a, paces in samples.items()}
    return {address: round(pace) for address, pace in medians.items() if pace > -math.inf}


def _closed_between(job: JobState, start: int, stop: int) -> list[AttemptState]:
    closed = [a for a in job.past_work if a.outcome and start <= a.outcome.at.timestamp < stop]
    return closed[-_RECALLED_ATTEMPTS:]


def _times(attempt: AttemptState) -> Iterator[tuple[Address, int]]:
    """A lone trainer that was not paid took all the time that there was. One of several may have
    waited for another."""
    for pipeline in attempt.pipelines:
        for address in filter(None, pipeline.trainers):
            verdict = attempt.outcome.verdicts.get(address) if attempt.outcome else None
            if verdict and verdict.paid and address in attempt.committed_at:
                yield address, attempt.committed_at[address] - attempt.opened.timestamp
            elif len(pipeline.trainers) == 1:
                yield address, attempt.commit_deadline - attempt.opened.timestamp


def _head_start(job: JobState, attempt: AttemptState, address: Address) -> int:
    """A lone trainer can begin a round while the one before is judged."""
    before, seat = job.completion_of(attempt.round - 1), attempt.seat(address)
    pipeline = attempt.pipeline(seat.pipeline) if seat else None
    alone = pipeline is not None and len(pipeline.trainers) == 1 and not job.terms.servers_commit
    if not (alone and attempt.attempt == 1 and before and before.sealed and before.outcome):
        return 0
    judging = before.outcome.at.timestamp - before.sealed.timestamp
    return judging if address in before.commitments else 0


def timed_out_attempts(job: JobState) -> int:
    """The latest attempts in a row in which no trainer committed."""
    count = 0
    for attempt in reversed(job.history):
        trainers = (seat for seat in attempt.seats if seat.role is Role.TRAINER)
        if not attempt.sealed or any(seat.address in attempt.commitments for seat in trainers):
            break
        count += 1
    return count


def out_of_time_note(job: JobState, work: Workloads | None) -> str:
    note = f"No trainer finished a round within the round_timeout of {job.terms.round_timeout:,} s"
    if work and (seconds := round_seconds(work.trainers, job.terms)) >= 1:
        note += f", and a round takes about {seconds:,.0f} s on one core"
    return f"{note}. Raise round_timeout, or lower steps_per_round."


def why_out_of_time(job: JobState) -> str | None:
    """For a job that ended on such attempts, unless its validator has said so already."""
    if not timed_out_attempts(job) or "round_timeout" in job.end_note:
        return None
    return out_of_time_note(job, notice.work if (notice := notice_of(job)) else None)
