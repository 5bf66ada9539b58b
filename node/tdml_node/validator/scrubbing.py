"""Looking for damage in what a job stores twice, before the other copy is damaged too."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from tdml.core import Digest, TdmlError, decode
from tdml.judging.report import Report
from tdml.protocol.state import JobState
from tdml.services.job_vaults import FOLDS, MODELS, REPORTS, SPEC, shard_name, work_name
from tdml.training.parts import Snapshot
from tdml_node.validator.job_store import StoredJob
from tdml_node.validator.local_faults import LostBlobError

_TIME_SHARE = 0.01
_LEAST_SECONDS = 0.01

_Blobs = Iterator[tuple[str, Digest]]


class Scrubber:
    """It goes round the blobs that cannot be computed again, in a small share of the time.

    The client's upload has a turn of its own, so that a long history does not crowd it out.
    """

    def __init__(self, repairing: Callable[[Callable[[], object]], object]) -> None:
        self._repairing, self._last = repairing, time.monotonic()
        self._left: dict[object, _Blobs] = {}

    def advance(self, job: JobState, held: StoredJob) -> None:
        seconds = max(_LEAST_SECONDS, _TIME_SHARE * (time.monotonic() - self._last))
        with suppress(TdmlError):
            held.scrub_records()
        for listing in (_upload, _history):
            stop = time.monotonic() + seconds
            with suppress(TdmlError, LostBlobError):  # whoever needs that blob will say so
                for name, digest in self._left.setdefault(listing, listing(job, held)):
                    self._repairing(partial(held.vaults[name].scrub, digest))
                    if time.monotonic() > stop:
                        break
                else:
                    del self._left[listing]
        self._last = time.monotonic()


def _upload(job: JobState, held: StoredJob) -> _Blobs:
    yield SPEC, job.terms.spec
    yield from ((FOLDS, digest) for digest in held.spec.fold_digests)
    for number, shard in enumerate(held.spec.shards):
        yield from ((shard_name(number), digest) for digest in shard.digests)
    yield MODELS, job.terms.model
    first = Snapshot.read(job.terms.model, held.vaults[MODELS])
    yield from ((MODELS, digest) for digest in first.digests)


def _history(job: JobState, held: StoredJob) -> _Blobs:
    for attempt in job.past_work:
        if attempt.outcome:
            yield REPORTS, attempt.outcome.report
        if attempt.outcome and not held.mode.serves:
            report = decode(held.vaults[REPORTS].get(attempt.outcome.report), Report)
            deliveries = filter(None, (finding.delivery for finding in report.findings))
            yield from ((work_name(attempt), digest) for digest in deliveries)
