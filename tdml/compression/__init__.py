"""Update codecs: deterministic and stateless, so that a compressed update can be audited."""

from tdml.compression.base import Codec
from tdml.compression.feedback import ErrorFeedback
from tdml.compression.names import CODECS, codec

__all__ = ["CODECS", "Codec", "ErrorFeedback", "codec"]
