"""What happens to a stage's gradients at its cuts, and on their way to its optimizer."""

from collections.abc import Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor

from tdml.arithmetic import NATIVE, Arithmetic
from tdml.core.tensors import TensorSpec, whole
from tdml.graph.runtime.distributed import laid_out_like
from tdml.training.work import StageChannel, Tensors


class StageGradients:
    """`holders` lists, for every trainable tensor of the model, the stages that hold it."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        holders: Mapping[str, Sequence[int]],
        stage: int,
        stages: int,
        arithmetic: Arithmetic = NATIVE,
    ) -> None:
        self._parameters, self._holders = parameters, holders
        self._stage, self._stages = stage, stages
        self._arithmetic = arithmetic

    def receive(
        self, specs: Mapping[str, TensorSpec], channel: StageChannel
    ) -> tuple[Tensors, bool]:
        """The gradients of the stage's outputs, and whether the micro-batch had a loss."""
        return (channel.receive(self._stage + 1, specs) if specs else {}), True

    def send(self, inputs: Tensors, has_loss: bool, channel: StageChannel) -> None:
        if inputs:
            channel.send(self._stage - 1, _gradients_of(inputs))

    def end_pass(self, has_loss: bool) -> None:
        if not has_loss:  # every label is masked, and PyTorch's own losses then give zeros
            for parameter in self._parameters.values():
                parameter.grad = gradient_of(parameter)

    def coalesce(self) -> None:
        """A sparse gradient lists a row once for each time that it was looked up."""
        for parameter in self._parameters.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()

    @torch.no_grad()
    def sum_tied(self, channel: StageChannel) -> None:
        """Give every holder of a tied weight the same sum, so that their copies never part."""
        for name, parameter in self._parameters.items():
            holders = self._holders[name]
            if len(holders) > 1:
                own = {name: whole(gradient_of(parameter))}
                spec = {name: TensorSpec.of(parameter)}
                for holder in set(holders) - {self._stage}:
                    channel.send(holder, own)
                total = torch.zeros_like(whole(parameter))
                for holder in holders:
                    share = own if holder == self._stage else channel.receive(holder, spec)
                    total += share[name].to(total.device)
                parameter.grad = laid_out_like(parameter, total)

    @torch.no_grad()
    def clip(self, max_norm: float, channel: StageChannel) -> None:
        """Clip by the norm over all stages, summed in one order wherever the model is cut."""
        owned: list[list[str]] = [[] for _ in range(self._stages)]
        for name, holders in self._holders.items():
            if holders:
                owned[holders[0]].append(name)
        own = torch.tensor(
            [self._norm(self._parameters[name].grad) for name in owned[self._stage]],
            dtype=torch.float64,
        )
        for stage in range(self._stages):
            if stage != self._stage:
                channel.send(stage, {"norms": own})
        norms: dict[str, float] = {}
        for stage, names in enumerate(owned):
            spec = {"norms": TensorSpec("float64", (len(names),))}
            theirs = own if stage == self._stage else channel.receive(stage, spec)["norms"]
            norms.update(zip(names, theirs.tolist(), strict=True))
        squares = self._arithmetic.total(norms[name] * norms[name] for name in sorted(norms))
        scale = max_norm / (self._arithmetic.power(squares, 0.5) + 1e-6)
        if not scale >= 1:
            for parameter in self._parameters.values():
                if parameter.grad is not None:
                    parameter.grad.mul_(scale)

    def _norm(self, gradient: Tensor | None) -> float:
        if gradient is None:
            return 0.0
        return self._arithmetic.norm(whole(_dense(gradient)), torch.float32)


class PortableGradients(StageGradients):
    """Neither a cut nor a kernel's strides decide which weights get a gradient, or what it is."""

    def receive(
        self, specs: Mapping[str, TensorSpec], channel: StageChannel
    ) -> tuple[Tensors, bool]:
        flags = {"reached": TensorSpec("bool", (len(specs),)), "has_loss": TensorSpec("bool", ())}
        message = channel.receive(self._stage + 1, {**specs, **flags})
        reached = compress(specs, message["reached"].tolist())
        return {name: message[name] for name in reached}, bool(message["has_loss"])

    def send(self, inputs: Tensors, has_loss: bool, channel: StageChannel) -> None:
        """Zeros are not the same as no gradient: an optimizer would decay the weights behind."""
        reached = [value.grad is not None for value in inputs.values()]
        flags = {"reached": reached, "has_loss": has_loss}
        message = {name: torch.tensor(flag, dtype=torch.bool) for name, flag in flags.items()}
        channel.send(self._stage - 1, _gradients_of(inputs) | message)

    def end_pass(self, has_loss: bool) -> None:
        """Autograd gives two weights views of one gradient, if the strides happen to suit both."""
        super().end_pass(has_loss)
        seen: set[torch.UntypedStorage] = set()
        for parameter in self._parameters.values():
            if (gradient := parameter.grad) is not None and not gradient.is_sparse:
                if (storage := gradient.untyped_storage()) in seen:
                    parameter.grad = gradient.clone()
                seen.add(storage)


def gradient_of(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.grad is None else _dense(tensor.grad)


def _gradients_of(values: Tensors) -> dict[str, Tensor]:
    return {name: gradient_of(value) for name, value in values.items()}


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient
