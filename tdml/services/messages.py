"""What nodes say to each other off the chain. Blobs travel apart, through `transfer`."""

from typing import Annotated

from msgspec import Meta, field

from tdml.core import Digest
from tdml.core.records import OpenRecord
from tdml.judging.report import Enrolment
from tdml.proof.trace import Envelope
from tdml.protocol.commitment import SignedCommitment
from tdml.protocol.state import AttemptState
from tdml.rpc import Method

POLL_SECONDS = 2.0
"""How long a listener holds a call that has nothing to say yet."""
CALL_SECONDS = 60.0
MAX_DELIVERY_BYTES = 64 * 2**20
MAX_LISTED_BLOBS = 64

_Number = Annotated[int, Meta(ge=0, lt=2**40)]


class Done(OpenRecord, frozen=True):
    pass


class AttemptId(OpenRecord, frozen=True):
    job: _Number
    round: _Number
    attempt: _Number

    @staticmethod
    def of(job: int, attempt: AttemptState) -> "AttemptId":
        return AttemptId(job, attempt.round, attempt.attempt)


class JobOffer(OpenRecord, frozen=True):
    """Comes before a job's blobs, which come before its terms are posted."""

    spec: Digest
    encrypted_keys: bytes = field(name="sealed_keys")
    size_bytes: Annotated[int, Meta(ge=0)]


class KeyRequest(OpenRecord, frozen=True):
    job: _Number
    recipient: bytes = b""
    """A client's public key. A node's is the one in the registry."""


class EncryptedKeys(OpenRecord, frozen=True):
    encrypted_keys: bytes = field(name="sealed_keys")


class ProbeResult(OpenRecord, frozen=True):
    job: _Number
    cuts: tuple[int, ...]
    enrolment: Enrolment


class Failure(OpenRecord, frozen=True):
    """The caller's probe raised or, if it has passed that, its work on the open round."""

    job: _Number
    privacy_limit: bool = False
    """Nothing raised: a member says that it may spend no more of its rows' privacy on the job."""


class SegmentsDone(OpenRecord, frozen=True):
    attempt: AttemptId
    segments: _Number


class StepsDone(OpenRecord, frozen=True):
    steps: _Number
    """Of the round's, the mean over its trainers, on their own word."""


class BlobList(OpenRecord, frozen=True):
    scope: Annotated[str, Meta(max_length=200)]
    digests: Annotated[tuple[Digest, ...], Meta(max_length=MAX_LISTED_BLOBS)]


class TotalSize(OpenRecord, frozen=True):
    size_bytes: Annotated[int, Meta(ge=0)]


class CopyRequest(OpenRecord, frozen=True):
    """Blobs of an earlier job, for one that the caller has offered."""

    source: BlobList
    target_scope: Annotated[str, Meta(max_length=200)]


class PendingRequest(OpenRecord, frozen=True):
    """The first release sends, and reads, only the fields of an `AttemptId`."""

    job: _Number
    round: _Number
    attempt: _Number
    wants_model: bool = False
    """A provisional model ends the wait."""
    uploading: bool = False
    """Nothing else does."""


class PendingBlobs(OpenRecord, frozen=True):
    digests: tuple[Digest, ...] = ()
    provisional_model: Digest | None = None
    """The next round's, if every audit of this one passes."""


class JobId(OpenRecord, frozen=True):
    job: _Number


class LostBlobs(OpenRecord, frozen=True):
    """What the validator would have back from any seat that holds it."""

    vaults: dict[Digest, str] = {}  # noqa: RUF012
    """By digest, the vault of each."""


class Closing(OpenRecord, frozen=True):
    """An attempt that has been judged, with the digest of its report."""

    attempt: AttemptId
    report: Digest


class StandbyPoll(OpenRecord, frozen=True):
    job: _Number
    seen: Closing | None = None
    """The last that the standby was told of."""
    held: Closing | None = None
    """The last that it has copied."""
    waits: bool = True
    """Whether to hold the call until there is news."""


class StandbyNews(OpenRecord, frozen=True):
    closing: Closing | None = None
    enrolments: tuple[ProbeResult, ...] = ()
    """They come with a closing that the standby has not seen."""


class SendRequest(OpenRecord, frozen=True):
    """Its payload is the message's blob, encrypted with the key of the job's trainers."""

    attempt: AttemptId
    envelope: Envelope


class ReceiveRequest(OpenRecord, frozen=True):
    attempt: AttemptId
    sender: _Number
    sequence: _Number


class HeartbeatAges(OpenRecord, frozen=True):
    silent_seconds: dict[str, float]
    """Since each seat's last heartbeat to this server, by address."""


# To the validator.
OFFER_JOB = Method("job.offer", JobOffer, Done)
GET_KEYS = Method("job.keys", KeyRequest, EncryptedKeys)
ENROL = Method("seat.enrol", ProbeResult, Done)
DELIVER = Method("seat.deliver", AttemptId, Done, uploads=True)  # an encoded `Delivery`
GET_PENDING_BLOBS = Method("seat.owed", PendingRequest, PendingBlobs)
GET_LOST_BLOBS = Method("job.lost", JobId, LostBlobs)
REPORT_FAILURE = Method("seat.failed", Failure, Done)
REPORT_STALL = Method("seat.stalled", AttemptId, Done)
REPORT_PROGRESS = Method("seat.progress", SegmentsDone, Done)
GET_PROGRESS = Method("job.progress", AttemptId, StepsDone)
MEASURE_BLOBS = Method("job.measure", BlobList, TotalSize)
COPY_BLOBS = Method("job.copy", CopyRequest, Done)
POLL_VALIDATOR = Method("standby.poll", StandbyPoll, StandbyNews)

# To a pipeline's server. The first two are what the first release has for `RELAY_STREAM`.
SEND_MESSAGE = Method("relay.post", SendRequest, Done, uploads=True)
RECEIVE_MESSAGE = Method("relay.collect", ReceiveRequest, Envelope, downloads=True)
HEARTBEAT = Method("relay.pulse", AttemptId, HeartbeatAges)
SUBMIT_COMMITMENT = Method("pipeline.commit", SignedCommitment, Done)
