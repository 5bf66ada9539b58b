"""Update codecs: deterministic and stateless, so that a compressed update can be audited."""

import math

from tdml.arithmetic import NATIVE, Arithmetic
from tdml.compression.base import Codec, Identity
from tdml.compression.dense import Bf16, Int8
from tdml.compression.feedback import ErrorFeedback, encode_with_feedback
from tdml.compression.sparse import Sparse
from tdml.core import JobError

__all__ = ["CODECS", "Codec", "ErrorFeedback", "codec", "encode_with_feedback"]

_BY_NAME: dict[str, Codec] = {"bf16": Bf16(), "int8": Int8()}
CODECS = (*_BY_NAME, "sparse")


def codec(name: str | None, arithmetic: Arithmetic = NATIVE) -> Codec:
    """None is the identity, and "sparse:0.01" keeps a hundredth of each large layer.

    `arithmetic` is for encoding. Decoding is the same in every one.
    """
    if name is None:
        return Identity()
    if name == "sparse":
        return Sparse(arithmetic=arithmetic)
    if name in _BY_NAME:
        return _BY_NAME[name]
    if not name.startswith("sparse:"):
        raise JobError(f"Unknown compression {name!r}. Choose None or one of: {', '.join(CODECS)}.")
    try:
        share = float(name.removeprefix("sparse:"))
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise JobError(
            f"Cannot use the compression {name!r}: the share to keep must be above 0 and at most "
            "1, as in 'sparse:0.01'."
        )
    return Sparse(share, arithmetic=arithmetic)
