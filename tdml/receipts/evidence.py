"""The blobs that let a job be checked again once its validator is gone, and whose each is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from tdml.core import Bytes, Digest, FormatError, decode
from tdml.proof.trace import Delivery
from tdml.protocol.accounts import author_of
from tdml.protocol.state import AttemptState, JobState
from tdml.receipts.receipt import Documents, reports_of
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec

T = TypeVar("T")


@dataclass(frozen=True)
class Piece:
    label: str
    """Names the round and the party."""
    kind: Literal["model", "work", "shard", "fold"]
    digest: Digest = ""
    attempt: AttemptState | None = None
    pipeline: int = 0


Visit = Callable[[Piece], Bytes | None]
"""Returns the blob, or None if it cannot be had. What that blob lists is then passed over."""


def walk_evidence(
    job: JobState, spec: JobSpec, documents: Documents, visit: Visit, round: int | None = None
) -> None:
    """Visit each blob of the evidence once, up to `round` if that is given."""
    client, seen = job.client, set[Digest]()

    def visit_once(piece: Piece) -> Bytes | None:
        if piece.digest in seen:
            return None
        seen.add(piece.digest)
        return visit(piece)

    def visit_all(like: Piece, digests: Iterable[Digest]) -> None:
        for digest in digests:
            visit_once(replace(like, digest=digest))

    def visit_model(label: str, digest: Digest) -> None:
        if snapshot := _read(visit_once(piece := Piece(label, "model", digest)), Snapshot):
            visit_all(piece, snapshot.digests)

    visit_model(f"Round 1: the starting model from the client {client}", job.terms.model)
    for attempt, report in reports_of(job, documents, round):
        where, validator = name_of(attempt), author_of(job, attempt)
        for finding in report.findings if report else ():
            label = f"{where}: the trace of the trainer {finding.address}"
            trace = Piece(label, "work", finding.delivery or "", attempt)
            if finding.delivery and (delivery := _read(visit_once(trace), Delivery)):
                label = f"{where}: the update or inputs of the trainer {finding.address}"
                visit_all(replace(trace, label=label), finding.evidence(delivery))
        if report and report.rollback:
            label = f"{where}: the state behind the rollback by the validator {validator}"
            visit_all(Piece(label, "work", attempt=attempt), report.rollback.carried)
        if attempt.outcome:
            visit_model(f"{where}: the model from the validator {validator}", attempt.outcome.model)
    for pipeline, shard in enumerate(spec.shards):
        label = f"Every round: the rows of pipeline {pipeline} from the client {client}"
        visit_all(Piece(label, "shard", pipeline=pipeline), shard.digests)
    label = f"Every round: the validation rows from the client {client}"
    visit_all(Piece(label, "fold"), spec.fold_digests)


def name_of(attempt: AttemptState) -> str:
    name = f"Round {attempt.round}" + (f", attempt {attempt.attempt}" * (attempt.attempt > 1))
    return f"{name}, the late work of pipeline {attempt.key[1]}" if attempt.late else name


def _read(data: Bytes | None, kind: type[T]) -> T | None:
    try:
        return None if data is None else decode(data, kind)
    except FormatError:  # the review of its round names that fault
        return None
