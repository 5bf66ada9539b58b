"""Names the tensors of a user's model and loss."""

import torch
from torch import Tensor, nn

from tdml.core import JobError
from tdml.core.tensors import DTYPES, TensorSpec
from tdml.graph.export.objective import Objective


def check_portable(what: str, tensor: object) -> None:
    if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
        raise JobError(f"{what} is lazy and has no shape yet. Run the model once first.")
    if not isinstance(tensor, Tensor):
        raise JobError(f"{what} is a {type(tensor).__name__}, and only tensors can travel.")
    if tensor.device.type != "cpu":
        raise JobError(
            f"{what} is on {tensor.device}, and cannot be copied from there. Load it onto the CPU."
        )
    if tensor.dtype not in DTYPES.values() or tensor.layout != torch.strided:
        raise JobError(
            f"{what} is a {tensor.layout} tensor of {tensor.dtype}, and only dense tensors of "
            f"{', '.join(DTYPES)} can travel."
        )


class Inventory:
    """Gives each distinct tensor one name, however many paths lead to it."""

    def __init__(self, objective: Objective) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.keys: dict[str, list[str]] = {}
        self._names: dict[int, str] = {}
        self._literals: dict[tuple[TensorSpec, bytes], Tensor] = {}
        model = objective.model
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            self.add(name, tensor)
        self.parameters = {name for name, _ in model.named_parameters()}
        self.buffers = {name for name, _ in model.named_buffers()}
        for key, tensor in model.state_dict(keep_vars=True).items():
            self.keys[self.add(key, tensor)].append(key)
        for path, parameter in objective.named_parameters():
            if parameter.requires_grad and id(parameter) not in self._names:
                raise JobError(
                    f"The loss has a trainable parameter, {path!r}, and only the model is trained. "
                    "Move it into the model, or freeze it."
                )
        paths: dict[str, Tensor] = dict(objective.named_parameters(remove_duplicate=False))
        paths.update(objective.named_buffers(remove_duplicate=False))
        self.by_path = {path: self.add(path, tensor) for path, tensor in paths.items()}

    def add_literal(self, name: str, tensor: Tensor) -> str:
        """For one that the model makes in each call, so that every trace has its own."""
        check_portable(f"The model's {name!r}", tensor)
        content = tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return self.add(name, self._literals.setdefault((TensorSpec.of(tensor), content), tensor))

    def add(self, name: str, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            check_portable(f"The model's {name!r}", tensor)
            while name in self.tensors:
                name += "_"
            self._names[id(tensor)], self.tensors[name], self.keys[name] = name, tensor, []
        return self._names[id(tensor)]
