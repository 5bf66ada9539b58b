"""What a node checks before it runs a stranger's job. It is meant for a worker with a cap."""

from tdml.aggregation.rules import RULES
from tdml.compression import codec
from tdml.core import FormatError
from tdml.core.units import UNLIMITED_BYTES, format_bytes
from tdml.graph.check import check_program
from tdml.graph.planning.costs import measure
from tdml.graph.portability import check_portable_program
from tdml.modes import mode_of
from tdml.protocol.metadata import Notice
from tdml.protocol.terms import Terms
from tdml.training.batching import is_sound, shapes_in
from tdml.training.optimizers import OPTIMIZERS
from tdml.training.parts import lay_out
from tdml.training.spec import JobSpec

_FLOPS_SLACK = 2.0, 1.1
"""For execution version 1, and later ones. Releases of TDML and PyTorch count a little apart."""


def validate_spec(
    spec: JobSpec, terms: Terms, notice: Notice, memory_bytes: int = UNLIMITED_BYTES
) -> None:
    """Raise a `TdmlError` unless the job is consistent and each block of it fits in memory."""
    program, recipe, version = spec.program, spec.recipe, spec.execution_version
    mode = mode_of(spec)
    check_program(program)
    codec(recipe.compression)
    steps, longest = recipe.total_steps, recipe.steps_per_round
    unbatched = [shard for shard in spec.shards if not shard.batches]
    batches = [size for shard in unbatched for size in recipe.epoch(shard.rows).sizes]
    parts = lay_out(program.tensors, spec.blocks, one_each=mode.placement.servers_compute)
    budget = (recipe.privacy.epsilon, recipe.privacy.delta) if recipe.privacy else (None, None)
    rules = mode.rules(terms, notice) | {
        "has another execution version than its notice": version == notice.execution_version,
        "has a mode that its execution version lacks": version >= mode.first_version,
        "has settings that its execution version lacks": version
        >= max(spec.least_version, notice.format_version()),
        "has another arithmetic than its notice": recipe.arithmetic == notice.arithmetic,
        "has another kind of audit than its notice": recipe.audit == notice.audit,
        "has another epsilon or delta than its notice": budget == (notice.epsilon, notice.delta),
        "asks for privacy, which its mode lacks": not recipe.privacy or "epsilon" in mode.settings,
        "asks for screening of whole rounds": notice.replay == "exact" or not notice.audit,
        "asks for screening, and is portable": notice.replay == "exact" or not notice.portable,
        "has a round with no steps, or too many": recipe.rounds <= steps <= recipe.rounds * longest
        and len(recipe.steps_in(recipe.rounds)) > 0,
        "has a batch with no rows, or too many": all(0 < n <= recipe.batch_size for n in batches),
        "lists batches that do not suit its program": all(
            is_sound(recipe, program, each) for each in (*spec.shards, *spec.folds)
        ),
        "names an unknown optimizer": recipe.optimizers <= OPTIMIZERS.keys(),
        "names an unknown aggregator": notice.aggregator in RULES,
        "has another number of rounds than its terms": recipe.rounds == terms.rounds,
        "has more segments than steps": recipe.segments <= longest,
        "lacks a rate for some step": all(len(g.rates) in (0, steps) for g in recipe.groups),
        "has parts that do not follow its blocks": spec.parts == parts,
        "trains a weight that no block uses": all(p.blocks for p in spec.parts if p.mutable),
        "has another mode than its notice": (notice.mode, notice.gradient) == (None, None)
        or notice == mode.announced(notice),
    }
    if broken := next((flaw for flaw, holds in rules.items() if not holds), None):
        raise FormatError(f"The job {broken}.")
    if notice.portable:
        check_portable_program(program)
    for graph, claimed, shards in (
        (spec.graph, spec.blocks, spec.shards),
        (program.eval, spec.eval_blocks, spec.folds),
    ):
        blocks = measure(
            program, graph, shapes_in(recipe, shards), len(claimed) > 1, recipe.computes_in
        )
        if [(b.stop, b.tensors) for b in blocks] != [(b.stop, b.tensors) for b in claimed]:
            raise FormatError("The job lists blocks that its graph does not have.")
        largest = max(blocks, key=lambda block: block.activation_bytes + block.working_bytes)
        if (needed := largest.activation_bytes + largest.working_bytes) > memory_bytes:
            raise FormatError(
                f"The job needs {format_bytes(needed)} at {largest.layer or 'its first layer'}, "
                f"and this node offers {format_bytes(memory_bytes)}. Raise micro_batches."
            )
        if sum(b.flops for b in blocks) > _FLOPS_SLACK[version > 1] * sum(b.flops for b in claimed):
            raise FormatError("The job lists fewer FLOPs than its graph takes.")
