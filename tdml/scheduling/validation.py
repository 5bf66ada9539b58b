"""What a node checks before it runs a stranger's job. It is meant for a worker with a cap."""

from tdml.aggregation.rules import RULES
from tdml.compression import codec
from tdml.errors import FormatError
from tdml.graph.check import check_program
from tdml.graph.planning.costs import measure
from tdml.protocol.metadata import Notice
from tdml.protocol.terms import Terms
from tdml.training.optimizers import STATE_SLOTS
from tdml.training.parts import lay_out
from tdml.training.spec import JobSpec
from tdml.units import UNLIMITED_BYTES, format_bytes


def validate_spec(
    spec: JobSpec, terms: Terms, notice: Notice, memory_bytes: int = UNLIMITED_BYTES
) -> None:
    """Raise a `TdmlError` unless the job is consistent and each block of it fits in memory."""
    program, recipe = spec.program, spec.recipe
    check_program(program)
    codec(recipe.compression)
    steps = recipe.rounds * recipe.steps_per_round
    shards = spec.sharing.shard_count if spec.sharing else terms.pipelines
    parts = lay_out(program.tensors, spec.blocks, for_servers=spec.sharing is not None)
    rules = {
        "has graphs that do not suit its mode": (program.train is None) == spec.maps,
        "has servers that do not suit its mode": _sharing_is_sound(spec, terms, notice),
        "has rows that do not suit its notice": spec.federated == (notice.dataset is not None),
        "is federated, yet split into stages": not spec.federated
        or (notice.stages == 1 and spec.mode == "local-steps"),
        "asks for screening outside local-steps mode": spec.mode == "local-steps"
        or notice.replay == "exact",
        "names an unknown optimizer": recipe.optimizer in STATE_SLOTS,
        "names an unknown aggregator": notice.aggregator in RULES,
        "has another number of rounds than its terms": recipe.rounds == terms.rounds,
        "has another number of shards than of pipelines": len(spec.shards) in (0, shards),
        "has no validation set": bool(spec.folds) or spec.maps,
        "has more segments than steps": recipe.segments <= recipe.steps_per_round,
        "lacks a rate for some step": all(len(g.rates) in (0, steps) for g in recipe.groups),
        "has parts that do not follow its blocks": spec.parts == parts,
        "trains a weight that no block uses": all(p.blocks for p in spec.parts if p.mutable),
    }
    if broken := next((flaw for flaw, holds in rules.items() if not holds), None):
        raise FormatError(f"The job {broken}.")
    rows = recipe.micro_sizes(recipe.batch_size)[0]
    for graph, claimed in ((program.train, spec.blocks), (program.eval, spec.eval_blocks)):
        blocks = measure(program, graph or program.eval, rows, cuttable=len(claimed) > 1)
        if [(b.stop, b.tensors) for b in blocks] != [(b.stop, b.tensors) for b in claimed]:
            raise FormatError("The job lists blocks that its graph does not have.")
        largest = max(blocks, key=lambda block: block.activation_bytes + block.working_bytes)
        if (needed := largest.activation_bytes + largest.working_bytes) > memory_bytes:
            raise FormatError(
                f"The job needs {format_bytes(needed)} at {largest.layer or 'its first layer'}, "
                f"and this node offers {format_bytes(memory_bytes)}. Raise micro_batches."
            )


def _sharing_is_sound(spec: JobSpec, terms: Terms, notice: Notice) -> bool:
    if (sharing := spec.sharing) is None:
        return spec.mode != "gradient" and not terms.servers_commit
    fits = sharing.servers == terms.pipelines <= sharing.trainers and notice.stages == 1
    return fits and spec.mode == "gradient" and terms.servers_commit and len(spec.blocks) == 1
