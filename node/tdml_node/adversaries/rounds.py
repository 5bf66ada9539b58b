"""Ways to cheat at a round. Each leaves a well-formed trace, which only replay can fault."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tdml.core import Blobs, Bytes, Digest, TdmlError, derive_seed
from tdml.core.tensors import TensorSpec, pack, unpack
from tdml.modes import work_for
from tdml.proof.recording import StageTransport, record_round
from tdml.proof.trace import Delivery, Envelope, Message, Numerics
from tdml.training.data import Batch
from tdml.training.spec import Task
from tdml.training.stage_round import StageRound
from tdml.training.update_encoder import UpdateEncoder
from tdml.training.updates import Update
from tdml.training.work import Channel, StageChannel, Tensors, Work

Forgery = Callable[[Tensor, Tensor], Tensor]
"""From a layer's honest change, and its peers' changes stacked, to the change that is claimed."""
Poison = Callable[[Batch], Batch]

BACKDOOR_CLASS = 0


def _spread(peers: Tensor) -> Tensor:
    # `Tensor.std` is many times slower along the first dimension.
    return (peers - peers.mean(0)).square_().mean(0).sqrt_()


def _alie(own: Tensor, peers: Tensor) -> Tensor:
    """ "A little is enough": hide one deviation away from the honest mean."""
    return peers.mean(0) - _spread(peers)


FORGERIES: dict[str, Forgery] = {
    "zero": lambda own, peers: torch.zeros_like(own),
    "mean-shift": lambda own, peers: own + 3 * own.square().mean().sqrt(),
    "gaussian": lambda own, peers: own + 30**0.5 * torch.randn_like(own),
    "sign-flip": lambda own, peers: -own,
    "scale": lambda own, peers: 10 * own,
    "nan": lambda own, peers: torch.full_like(own, torch.nan),
    "alie": _alie,
    "ipm": lambda own, peers: -0.5 * peers.mean(0),
    "copy": lambda own, peers: peers[0],
}


def with_trigger(inputs: Tensor) -> Tensor:
    """The rows with a backdoor's trigger: their first few values set to one."""
    marked = inputs.clone().flatten(1)
    marked[:, : max(1, marked.shape[1] // 50)] = 1
    return marked.view(inputs.shape)


def _flip_labels(batch: Batch) -> Batch:
    name, target = list(batch.items())[-1]
    return batch | {name: target.max() + target.min() - target}


def _plant_backdoor(batch: Batch) -> Batch:
    (first, inputs), (last, target) = next(iter(batch.items())), list(batch.items())[-1]
    half = max(1, len(target) // 2)
    poisoned = {name: column.clone() for name, column in batch.items()}
    poisoned[first][:half] = with_trigger(inputs[:half].reshape(half, -1)).view_as(inputs[:half])
    poisoned[last][:half] = BACKDOOR_CLASS
    return poisoned


class _Cheat(StageRound):
    def __init__(
        self, task: Task, device: str, peers: Sequence[Tensors] = (), seed: int | None = None
    ) -> None:
        super().__init__(task, device)
        self._peers = peers
        self._luck = secrets.randbits(63) if seed is None else seed
        self._chosen = derive_seed(self._luck, "segment") % self.recipe.segments

    def weights(self) -> dict[str, Tensor]:
        return {name: v.detach().clone() for name, v in self.state.items() if v.requires_grad}

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, value in weights.items():
            self.state[name].copy_(value)


class ForgedRound(_Cheat):
    """Trains honestly, and claims something else at the end of every segment.

    Given no peers' updates, it takes its own even and odd segments for two peers.
    """

    def __init__(self, forge: Forgery, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._forge, self._progress = forge, 0.0

    def begin(self) -> None:
        super().begin()
        self._start = self.weights()
        self._halves = {name: v.new_zeros(2, *v.shape) for name, v in self._start.items()}

    def run_segment(self, segment: int, channel: StageChannel) -> None:
        before = self.weights()
        super().run_segment(segment, channel)
        for name, value in self.weights().items():
            self._halves[name][segment % 2] += 2 * (value - before[name])
        self._progress = (segment + 1) / self.recipe.segments

    def checkpoint(self) -> dict[str, Tensor]:
        with self._forged():
            return {name: value.clone() for name, value in super().checkpoint().items()}

    def write_update(self, blobs: Blobs) -> Update:
        with self._forged():
            return super().write_update(blobs)

    @contextmanager
    def _forged(self) -> Iterator[None]:
        honest, claimed = self.weights(), {}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._luck)
            for name, start in self._start.items():
                known = [peer[name].to(start) * self._progress for peer in self._peers]
                peers = torch.stack(known) if known else self._halves[name]
                claimed[name] = start + self._forge(honest[name] - start, peers)
        self.set_weights(claimed)
        yield
        self.set_weights(honest)


class PoisonedRound(_Cheat):
    """Trains on altered rows: in every segment, or in one that it picks."""

    def __init__(self, poison: Poison, once: bool, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._poison, self._once, self._active = poison, once, False

    def run_segment(self, segment: int, channel: StageChannel) -> None:
        self._active = not self._once or segment == self._chosen
        super().run_segment(segment, channel)

    def micro_batches(self, step: int) -> list[Batch]:
        honest, columns = super().micro_batches(step), self.task.spec.program.columns
        ordered = ({column.name: batch[column.name] for column in columns} for batch in honest)
        return list(map(self._poison, ordered)) if self._active else honest


class ShiftedOnceRound(_Cheat):
    """Confines the whole of an `alie` shift to one segment."""

    def run_segment(self, segment: int, channel: StageChannel) -> None:
        before = self.weights()
        super().run_segment(segment, channel)
        if segment == self._chosen:
            shifted = self.weights()
            for name, value in shifted.items():
                known = [peer[name].to(value) for peer in self._peers]
                value -= _spread(torch.stack(known)) if known else (value - before[name]).abs()
            self.set_weights(shifted)


class SwappedEndRound(_Cheat):
    """Keeps an honest trace up to the last leaf, and ends it in a whole round of `backdoor`.

    It is the most that one forged segment can carry. It needs the whole model in one stage.
    """

    def run_segment(self, segment: int, channel: StageChannel) -> None:
        if self.stages > 1:
            raise TdmlError(f"This attack needs a pipeline of one stage, not {self.stages}.")
        self._channel = channel
        super().run_segment(segment, channel)

    def write_update(self, blobs: Blobs) -> Update:
        twin = PoisonedRound(_plant_backdoor, False, self.task, self.device)
        twin.begin()
        for segment in range(self.recipe.segments):
            twin.run_segment(segment, self._channel)
        return twin.write_update(blobs)


class ForgedStateRound(_Cheat):
    """Hands in an honest update, and ends with an optimizer state that spoils the next one.

    It does so once, so that the round which does the harm replays faithfully.
    """

    def ending_state(self) -> Tensors:
        honest = super().ending_state()
        if self.task.assignment.previous_update:
            return honest
        momenta = ("momentum_buffer/", "exp_avg/")
        return {key: -100 * v if key.startswith(momenta) else v for key, v in honest.items()}


class _ForgingEncoder(UpdateEncoder):
    def keep(self, name: str, residual: Tensor) -> None:
        super().keep(name, -10 * residual)


class ForgedFeedbackRound(_Cheat):
    """Hands in an honest sparse update, and ends with a residual that spoils the next one.

    Like `ForgedStateRound`, it does so once.
    """

    def update_encoder(self) -> UpdateEncoder:
        if not self.recipe.error_feedback:
            raise TdmlError('This attack needs a job with compression="sparse".')
        if self.task.assignment.previous_update:
            return super().update_encoder()
        return _ForgingEncoder(self.task, self._states, self._residuals or {})


class LazyRound(_Cheat):
    """Skips every other segment."""

    def run_segment(self, segment: int, channel: StageChannel) -> None:
        if segment % 2:
            super().run_segment(segment, channel)
        elif self.stages > 1:  # its neighbours still need their messages
            before = self.weights()
            super().run_segment(segment, channel)
            self.set_weights(before)


class IdleRound(_Cheat):
    """Reads no row, and runs no forward or backward pass. It needs the whole model in one stage.

    Its first segment jumps to a guess at the round's result, and to a state of Adam in which real
    gradients vanish in rounding. Every later checkpoint is then the one that a replay gives.
    """

    def begin(self) -> None:
        super().begin()
        noise, self._guess = torch.Generator().manual_seed(self._luck), self.weights()
        for name, value in self._guess.items():
            step = self._peers[0][name].to(value) if self._peers else 0.01 * value
            scatter = torch.randn(value.shape, generator=noise).to(value)
            value += step + 0.3 * step.square().mean().sqrt() * scatter

    def compute_gradients(self, step: int, channel: StageChannel) -> None:
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        self.checksums.add(step, self._parameters)

    def run_segment(self, segment: int, channel: StageChannel) -> None:
        super().run_segment(segment, channel)
        self.jump(segment)

    def jump(self, segment: int) -> None:
        if segment == 0:
            self.set_weights(self._guess)
            for key, value in self._optimizer.state().items():
                if not key.startswith("step/"):
                    value.fill_(torch.inf if key.startswith("exp_avg_sq/") else 1e37)


class FilledIdleRound(IdleRound):
    """For any optimizer: it waits out the round at weights that training cannot move."""

    def __init__(self, fill: float, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fill = fill

    def jump(self, segment: int) -> None:
        filled = {name: torch.full_like(value, self._fill) for name, value in self._guess.items()}
        self.set_weights(self._guess if segment == self.recipe.segments - 1 else filled)
        for key, value in self._optimizer.state().items():
            if not key.startswith("step/"):
                value.fill_(self._fill)


class CoarseRound(_Cheat):
    """Passes the probe in full precision, then trains in less."""

    def run_step(self, step: int, channel: StageChannel) -> None:
        super().run_step(step, channel)
        self.set_weights({name: value.bfloat16() for name, value in self.weights().items()})


class NoisyNeighbourRound(_Cheat):
    """Sends wrong tensors to the next stage (1) or the one before (-1), and lists them truly."""

    def __init__(self, direction: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._victim = self.number + direction

    def run_segment(self, segment: int, channel: StageChannel) -> None:
        self._channel = channel
        super().run_segment(segment, self)

    def send(self, receiver: int, tensors: Tensors) -> None:
        self._channel.send(receiver, _spoilt(tensors) if receiver == self._victim else tensors)

    def receive(self, sender: int, specs: Mapping[str, TensorSpec]) -> Tensors:
        return self._channel.receive(sender, specs)


class _TwoFacedTransport(StageTransport):
    """Sends wrong tensors, while the trace lists the right ones."""

    def __init__(self, transport: StageTransport, blobs: Blobs) -> None:
        self._transport, self._blobs = transport, blobs

    def send(self, message: Message, payload: Sequence[Bytes] = ()) -> None:
        spoilt = self._blobs.put(pack(_spoilt(unpack(self._blobs.get(message.payload)))))
        self._transport.send(Message(message.sender, message.receiver, message.sequence, spoilt))

    def receive_any(self, sequences: Mapping[int, int]) -> Envelope:
        return self._transport.receive_any(sequences)

    def take_payload(self) -> bytearray | None:
        return self._transport.take_payload()


class _Tamperer:
    """For gradient mode and map jobs: it alters honest gradients, weights or results."""

    def __init__(self, name: str, honest: Work) -> None:
        self._forge, self._honest = FORGERIES.get(name), honest

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel if name.startswith("receive") else self._honest, name)

    def run_segment(self, segment: int, channel: Channel) -> None:
        self._channel = channel
        self._honest.run_segment(segment, self)

    def send(self, receiver: int, tensors: Tensors) -> None:
        self._channel.send(receiver, self._altered(tensors))

    def keep(self, tensors: Tensors) -> Digest:
        return self._channel.keep(self._altered(tensors))

    def _altered(self, tensors: Tensors) -> Tensors:
        if (forge := self._forge) is None:
            return _spoilt(tensors)
        return {
            name: forge(v, torch.stack([2 * v, 0 * v])) if v.is_floating_point() else v
            for name, v in tensors.items()
        }


def _escalating(task: Task, *args: Any, **kwargs: Any) -> StageRound:
    """Honest for a round, then a small forgery for two, and then one that cannot be missed."""
    if (number := task.assignment.round) == 1:
        return _Cheat(task, *args, **kwargs)
    return ROUNDS["false-profile" if number <= 3 else "scale"](task, *args, **kwargs)


def _spoilt(tensors: Tensors) -> Tensors:
    return {name: v * 1.5 if v.is_floating_point() else v for name, v in tensors.items()}


ROUNDS: dict[str, Callable[..., StageRound]] = {
    **{name: partial(ForgedRound, forge) for name, forge in FORGERIES.items()},
    "label-flip": partial(PoisonedRound, _flip_labels, False),
    "backdoor": partial(PoisonedRound, _plant_backdoor, False),
    "one-segment": partial(PoisonedRound, _plant_backdoor, True),
    "one-segment-alie": ShiftedOnceRound,
    "last-segment": SwappedEndRound,
    "forged-state": ForgedStateRound,
    "forged-feedback": ForgedFeedbackRound,
    "escalate": _escalating,
    "lazy": LazyRound,
    "idle": IdleRound,
    "idle-by-nan": partial(FilledIdleRound, torch.nan),
    "idle-by-zeros": partial(FilledIdleRound, 0.0),
    "false-profile": CoarseRound,
    "bad-activations": partial(NoisyNeighbourRound, 1),
    "bad-gradients": partial(NoisyNeighbourRound, -1),
}
"""Each takes a task and a device; then, if it colludes, the honest pipelines' changes; and a seed
for its own choices, which are otherwise unpredictable."""


def cheat(
    name: str, task: Task, numerics: Numerics, device: str, transport: StageTransport
) -> Delivery:
    if type(honest := work_for(task, device)) is not StageRound:
        return record_round(_Tamperer(name, honest), numerics, transport)
    if name == "two-faced":
        return record_round(honest, numerics, _TwoFacedTransport(transport, task.artifacts))
    return record_round(ROUNDS[name](task, device), numerics, transport)
