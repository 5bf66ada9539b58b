"""How much of a service's work may be under way at once. The owner and the seats agree on it."""

from tdml.crypto.encryption import encrypted_size
from tdml.serving.signature import Signature
from tdml.training.spec import JobSpec

MAX_BATCH_BYTES = 128 * 2**20
"""A relay holds one batch for each of its streams, and the owner writes the spec."""
_HEADER_BYTES = 2**18


def batch_bytes(spec: JobSpec, stages: int = 1) -> int:
    """The tensors of the largest batch: its inputs, what crosses a cut, or its outputs."""
    signature = Signature.of(spec)
    inputs = signature.input_row_bytes * signature.batch_rows
    outputs = signature.output_row_bytes * signature.batch_rows
    # The columns that the last stage reads cross every cut.
    crossing = max(block.crossing_bytes for block in spec.blocks) + inputs if stages > 1 else 0
    return max(inputs, outputs, crossing)


def payload_limit_bytes(spec: JobSpec, stages: int) -> int:
    """For one frame of the stream of batches."""
    return encrypted_size(min(2 * batch_bytes(spec, stages), MAX_BATCH_BYTES) + _HEADER_BYTES)


def batches_in_flight(stages: int) -> int:
    """Twice what a gateway sends a replica at once, since it may have given up on as many."""
    return 2 * (stages + 1)
