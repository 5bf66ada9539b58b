"""What a worker tells its daemon. It runs strangers' graphs, so it sends data and never a pickle.

The daemon decodes a result to the return annotation of the function that it asked for.
"""

import inspect
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Annotated, Any, Generic, TypeVar

from msgspec import Meta, Struct, msgpack
from torch import Tensor

from tdml.core import MissingBlobError, TdmlError
from tdml.core.tensors import pack, unpack
from tdml.proof.executor import WorkerDiedError, WorkerError
from tdml.proof.trace import Message
from tdml_node.workers.payloads import MAX_PAYLOAD_BYTES

T = TypeVar("T")

MAX_REPLY_BYTES = 512 * 2**20


class Returned(Struct, Generic[T], tag=True):
    value: T
    last: bool = False
    """The worker is unfit for more work."""


class Raised(Struct, tag=True):
    classes: list[str]
    """The error's class and then its bases, by name."""
    text: str
    blob: tuple[str, str] | None = None
    """The vault and digest of one that is missing."""
    last: bool = False

    @staticmethod
    def of(error: TdmlError) -> "Raised":
        text = str(error).encode(errors="replace").decode()  # a file's name may hold surrogates
        blob = (error.vault, error.digest) if isinstance(error, MissingBlobError) else None
        return Raised([repr(each) for each in type(error).__mro__], text, blob)

    def error(self) -> TdmlError:
        """It is of a class that the daemon has loaded already, and no constructor runs."""
        known = {repr(each): each for each in _error_classes(TdmlError)}
        kind = next((known[name] for name in self.classes if name in known), WorkerError)
        error = kind.__new__(kind, self.text)
        if self.blob and isinstance(error, MissingBlobError):
            error.vault, error.digest = self.blob
        return error


class Sent(Struct, tag=True):
    message: Message
    payload_bytes: Annotated[int, Meta(ge=0, le=2 * MAX_PAYLOAD_BYTES)] = 0
    """So many follow on the pipe: the tensors, and their header."""


class Awaited(Struct, tag=True):
    sequences: dict[int, int]


class Progressed(Struct, tag=True):
    segments: int


Request = Sent | Awaited | Progressed
"""What a worker asks of the transport that the daemon holds."""


def return_type(function: Callable[..., object]) -> Any:
    kind = inspect.signature(function).return_annotation
    if kind is inspect.Signature.empty:
        raise TypeError(f"{function} needs a return annotation to run in a worker.")
    quoted = isinstance(kind, str)
    return inspect.signature(function, eval_str=True).return_annotation if quoted else kind


def send_reply(pipe: Connection, reply: Returned[Any] | Raised | Request) -> None:
    data = msgpack.encode(reply, enc_hook=_encode_tensor)
    if len(data) > MAX_REPLY_BYTES:
        raise WorkerError(f"The result has {len(data):,} bytes, and may have {MAX_REPLY_BYTES:,}.")
    pipe.send_bytes(data)


def read_reply(pipe: Connection, returns: Any) -> Returned[Any] | Raised | Request:
    kinds = Returned[returns] | Raised | Request
    decoder = msgpack.Decoder(kinds, dec_hook=_decode_tensor)
    data = pipe.recv_bytes(MAX_REPLY_BYTES)
    try:
        return decoder.decode(data)  # type: ignore[no-any-return]
    except Exception as error:
        cause = str(error)[:200]
        raise WorkerDiedError(f"The worker was ended for a malformed reply: {cause}") from None


def _encode_tensor(value: object) -> bytes:
    if not isinstance(value, Tensor):
        raise WorkerError(f"A worker cannot return a {type(value).__name__}.")
    return b"".join(pack({"tensor": value}))


def _decode_tensor(kind: type, data: bytes) -> Tensor:
    return unpack(data)["tensor"]  # msgspec refuses it if another kind was expected


def _error_classes(base: type[TdmlError]) -> Iterator[type[TdmlError]]:
    if not base.__module__.startswith("tdml.chain"):  # a worker cannot speak for the chain
        yield base
        for each in base.__subclasses__():
            yield from _error_classes(each)
