"""A user's model and loss as one module, from a batch's columns to named tensors."""

import dataclasses
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tdml.core import JobError
from tdml.graph.export.structure import Structure, arguments_of

Loss = Callable[..., Tensor]

LOSS_LAYER = "(loss)"
TARGET_NAMES = ("labels", "label", "target")
_PREDICTION_NAMES = ("logits", "output", "prediction", "sample", "last_hidden_state")
_INDEX_ARGUMENTS: dict[Callable[..., Any], tuple[int, str]] = {
    F.cross_entropy: (1, "target"),
    F.nll_loss: (1, "target"),
    F.multi_margin_loss: (1, "target"),
    F.one_hot: (0, "tensor"),
    F.embedding: (0, "input"),
}
_NARROW = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32)


class _WideLabels(TorchFunctionMode):
    """Casts labels and indices to int64, which is exact, where PyTorch wants that."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if func in _INDEX_ARGUMENTS:
            place, name = _INDEX_ARGUMENTS[func]
            given: Any = args if place < len(args) else kwargs
            key = place if given is args else name
            if getattr(given[key], "dtype", None) in _NARROW:
                given[key] = given[key].long()
        return func(*args, **kwargs)


class Step(ABC):
    """Takes the place of a loss, where a framework decides how a batch reaches the model."""

    target: str | None = None
    """The column that holds the labels, if it is known."""
    trains_all = False
    """Whether the framework calls `model.train()`, so that no module stays in eval mode."""
    counters: Sequence[tuple[Any, str]] = ()
    """The attributes that the framework advances, such as its step, each after its owner."""
    code: Sequence[Callable[..., Any]] = ()
    """The user's functions that the step runs, the main one first."""

    @abstractmethod
    def __call__(self, model: Any, batch: Any) -> Any:
        """What a model with its own loss would return. `model.training` tells which is wanted."""


class Objective(nn.Module):
    """Gives "loss" if `scored`, and in eval mode also "output", if there is a prediction.

    With `every_output` it gives instead all that the model returns, as `outputs_in` names it.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss | None,
        columns: list[str],
        structure: Structure,
        scored: bool,
        every_output: bool = False,
    ) -> None:
        super().__init__()
        self._every_output = every_output
        self.model, self.loss = model, loss
        self.columns, self.structure, self.scored = tuple(columns), structure, scored
        self.keywords = keywords = structure.keywords
        arguments = tuple(arguments_of(structure.template))
        self._renamed = _label_renaming(model, arguments) if loss is None else {}
        if isinstance(loss, Step):
            self.target = loss.target
        else:
            self.target = None if loss is None else _target(arguments, keywords)

    def left_in_eval(self) -> list[nn.Module]:
        """The modules that stay in eval mode in training, as they would in the user's loop.

        A model that is itself in eval mode, as `from_pretrained` gives it, is trained as a whole.
        """
        if isinstance(self.loss, Step) and self.loss.trains_all:
            return []
        roots = [each for each in self.children() if each is not self.model or each.training]
        return [module for root in roots for module in root.modules() if not module.training]

    def forward(self, *columns: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The outputs, and the buffers that were assigned to, which a trace alone would lose."""
        before = dict(self.named_buffers())
        with _WideLabels():
            outputs = self._outputs(columns)
        assigned = {
            path: new
            for path, new in self.named_buffers()
            if (old := before.get(path, new)) is not new and old.shape == new.shape
        }
        return outputs, assigned

    def _outputs(self, columns: Sequence[Tensor]) -> dict[str, Tensor]:
        batch = self.structure.rebuild(dict(zip(self.columns, columns, strict=True)))
        if isinstance(self.loss, Step):
            output, target = self.loss(self.model, batch), None
        else:
            inputs = {self._renamed.get(name, name): v for name, v in arguments_of(batch).items()}
            target = None if self.target is None else inputs.pop(self.target)
            output = self.model(**inputs) if self.keywords else self.model(*inputs.values())
        prediction = prediction_in(output)
        if self._every_output and (named := outputs_in(output)):
            return named
        results = {}
        if self.scored:
            results["loss"] = _scalar(self.score(output, prediction, target))
        elif prediction is None:
            raise JobError(
                f"The model returns a {type(output).__name__} with no tensor of predictions. "
                "Return a tensor with one entry a row, or an object with `logits`."
            )
        if prediction is not None and not self.training:
            results["output"] = prediction
        return results

    def score(self, output: Any, prediction: Tensor | None, target: Tensor | None) -> object:
        if self.loss is None or isinstance(self.loss, Step):
            return _own_loss(output)
        try:
            return self.loss(output, target)
        except (TypeError, AttributeError):
            # The loss wants a tensor, and the model wraps its prediction in something else.
            if prediction is None or prediction is output:
                raise
        return self.loss(prediction, target)


def _target(columns: tuple[str, ...], keywords: bool) -> str:
    targets = [name for name in TARGET_NAMES if name in columns] if keywords else columns[-1:]
    if not targets or len(columns) < 2:
        raise JobError(
            f"A loss needs inputs and a target, and the data has only the columns {list(columns)}. "
            + ("Call the target 'labels'" if keywords else "Put the target last in each row")
            + ", or pass loss=None if the model computes its own."
        )
    return targets[0]


def _label_renaming(model: nn.Module, arguments: Sequence[str]) -> dict[str, str]:
    """Hugging Face's data sets say `label` and its models `labels`. Its collators do the same."""
    if "label" not in arguments or "labels" in arguments:
        return {}
    taken = inspect.signature(model.forward).parameters
    return {"label": "labels"} if "labels" in taken and "label" not in taken else {}


def _field(output: Any, name: str) -> object:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def prediction_in(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        candidates: list[object] = [output]
    else:
        candidates = [_field(output, name) for name in _PREDICTION_NAMES]
        if isinstance(output, Mapping | tuple | list):
            candidates += output.values() if isinstance(output, Mapping) else output
    return next((item for item in candidates if isinstance(item, Tensor) and item.ndim), None)


def outputs_in(output: Any, name: str = "") -> dict[str, Tensor]:
    """Each tensor in a model's result, but for single numbers such as a loss.

    A lone tensor is "output", and those of a tuple "output_0" and so on. The rest keep their
    keys or fields, as in "logits" and "hidden_states_0".
    """
    if isinstance(output, Tensor):
        plain = re.sub(r"\W", "_", name or "output", flags=re.ASCII)
        return {"output_loss" if plain == "loss" else plain: output} if output.ndim else {}
    items: Iterable[tuple[object, Any]] = ()
    if isinstance(output, Mapping):
        items = output.items()
    elif hasattr(output, "_fields"):
        items = zip(output._fields, output, strict=True)
    elif isinstance(output, tuple | list):
        name, items = name or "output", enumerate(output)
    elif dataclasses.is_dataclass(output):
        items = ((each.name, getattr(output, each.name)) for each in dataclasses.fields(output))
    found: dict[str, Tensor] = {}
    for key, value in items:
        inner = outputs_in(value, f"{name}_{key}" if name else str(key))
        if twice := found.keys() & inner.keys():
            raise JobError(f"Two outputs would both be called {min(twice)!r}. Rename one.")
        found |= inner
    return found


def _own_loss(output: Any) -> object:
    items = output if isinstance(output, tuple | list) else [output]
    scalars = [item for item in items if isinstance(item, Tensor) and not item.ndim]
    loss = _field(output, "loss")
    if loss is None and len(scalars) != 1:
        raise JobError(
            "No loss was given, and the model's output carries none. Pass `loss`, or give the "
            "model its labels and have it return a scalar or an object with a `loss`."
        )
    return scalars[0] if loss is None else loss


def _scalar(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        kind = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
        raise JobError(f"The loss must be a floating-point tensor, and it is a {kind}.")
    if any(not isinstance(size, int) or size != 1 for size in loss.shape):
        raise JobError(
            "The loss must be one number for the whole batch, and it has several. "
            "Take their mean, or use reduction='mean'."
        )
    return loss.reshape(()) if loss.ndim else loss
