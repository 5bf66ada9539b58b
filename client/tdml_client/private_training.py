"""Refusing, before payment, a model that DP-SGD would train to something else than its loop."""

from collections.abc import Callable

from tdml.core import JobError, warn
from tdml.graph.ir import COUNT, TERM, Graph, Program
from tdml.graph.operators import operator

_ALONE = "With epsilon, each row is trained on alone"
_CLASS_LOSSES = "cross_entropy_loss", "nll_loss", "nll_loss_nd"


def check_rows_apart(program: Program, trains_on_one_row: Callable[[], bool]) -> None:
    """A member is safe without this, since it never lets one row see another."""
    graph = program.train or program.eval
    for node in graph.nodes:
        if operator(node.op).family == "batch_norm" and node.args.get("training"):
            raise JobError(
                f"Layer {node.layer or 'model'!r} is a BatchNorm in training, which mixes the rows "
                f"of a batch. {_ALONE}. Use GroupNorm or LayerNorm in its place, as "
                "opacus.validators.ModuleValidator.fix(model) does, or put a pretrained one in "
                "eval mode."
            )
    if buffer := next((each.name for each in program.tensors if each.role == "buffer"), None):
        raise JobError(
            f"Layer {buffer.rpartition('.')[0] or 'model'!r} changes the buffer {buffer!r} in "
            "training. With epsilon no buffer changes, since one could carry rows out. Put that "
            "layer in eval mode, or give it track_running_stats=False if it has that setting."
        )
    if program.coupled:
        raise JobError(
            "The model or its loss mixes the rows of a batch, as a contrastive loss, mixup or a "
            f"statistic of the batch does. {_ALONE}. Use a loss that is a mean over rows, and "
            "put what must be compared, such as a pair and its negatives, into one row."
        )
    if not trains_on_one_row():
        raise JobError(
            f"The model fails on a batch of one row. {_ALONE}. A squeeze() without a dimension "
            "is the usual cause."
        )
    _warn_of_weighting(graph)


def _warn_of_weighting(graph: Graph) -> None:
    terms = (name for name in graph.outputs if name.startswith(TERM))
    if any(name.replace(TERM, COUNT) not in graph.outputs for name in terms):
        warn(
            "The loss is a sum over the batch. With epsilon the rows' gradients are averaged, so a "
            "step is batch_size times smaller than your loop's. Use a mean, and set the rate to it."
        )
    losses = (node for node in graph.nodes if operator(node.op).family in _CLASS_LOSSES)
    if any(node.args.get("weight") and node.args.get("reduction", 1) == 1 for node in losses):
        warn(
            f"{_ALONE}, and the mean of one label cancels its class weight. To keep the weights, "
            'give reduction="none" and take .mean() of the result.'
        )
