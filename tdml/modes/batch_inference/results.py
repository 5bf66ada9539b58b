"""The results of a map job, as one attempt's last stages handed them in."""

from collections.abc import Iterator

from tdml.digests import digest_of
from tdml.errors import FormatError
from tdml.judging.context import Deliveries, RoundContext
from tdml.modes.batch_inference.work import batches_of, checkpoint_of, result_prefix
from tdml.proof.trace import Delivery
from tdml.protocol.state import Seat
from tdml.tensors import TensorSpec, pack, unpack
from tdml.training.work import Tensors, strip_prefix


def read_results(
    context: RoundContext, deliveries: Deliveries, seat: Seat
) -> Iterator[tuple[int, range, Tensors]]:
    """Each batch's shard, rows and results. Raises `FormatError` if one is missing or misshapen."""
    if seat.address not in deliveries:
        raise FormatError(f"There are no results from {seat.address}.")
    spec, parts = context.spec, deliveries[seat.address].update.parts
    for segment in range(spec.recipe.segments):
        if segment not in parts:
            raise FormatError(f"There are no results for segment {segment}.")
        kept = unpack(context.stores.artifacts.get(parts[segment]))
        for shard, step, rows in batches_of(spec, context.assignment(seat), segment):
            results = strip_prefix(result_prefix(shard, step), kept)
            found = {name: TensorSpec.of(value) for name, value in results.items()}
            due = {name: each.for_rows(len(rows)) for name, each in spec.results.items()}
            if found != due:
                raise FormatError(f"The results for step {step} of shard {shard} are misshapen.")
            yield shard, rows, results


def results_flaw(context: RoundContext, deliveries: Deliveries, seat: Seat) -> str | None:
    try:
        for _ in read_results(context, deliveries, seat):
            pass
    except FormatError as error:
        return str(error)
    return None


def results_follow_trace(delivery: Delivery) -> bool:
    """Or a trace could be honest up to its last segment, and swap every result there."""
    kept = [digest for _, digest in sorted(delivery.update.parts.items())]
    return all(
        leaf.state == digest_of(pack(checkpoint_of(kept[:count])))
        for count, leaf in enumerate(delivery.leaves[1:-1], 1)
    )
