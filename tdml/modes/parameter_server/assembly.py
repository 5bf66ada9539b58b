"""In gradient mode, the next model: each parameter as its servers left it, and the mean buffers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tdml.aggregation.rules import combine
from tdml.arithmetic.portable.errors import SelfTestError
from tdml.core import Blobs, Digest, FormatError
from tdml.core.tensors import pack, unpack
from tdml.judging.context import Deliveries, RoundContext
from tdml.modes.parameter_server import log
from tdml.modes.parameter_server.exchange import Exchange, field
from tdml.proof.executor import is_out_of_memory
from tdml.protocol.terms import Role
from tdml.training.optimizers import StageOptimizer
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec
from tdml.training.updates import Update
from tdml.training.work import Tensors


class UncoveredError(FormatError):
    """Honest servers leave this behind too, if others vanish."""


@dataclass(frozen=True)
class Assembly:
    model: Digest
    answered_for: bool
    """Whether every trainer with a gradient in it has delivered a trace that can be audited."""
    unanimous: bool
    """Whether every server that delivered has the same log, and every replica the same weights."""


def assemble(context: RoundContext, deliveries: Deliveries, sink: Blobs) -> Assembly:
    """Raises `FormatError` unless servers with one log hold every parameter, in sound form."""
    spec, blobs = context.spec, context.stores.artifacts
    delivered = [seat for seat in context.workers if seat.address in deliveries]
    by_log: dict[Digest, dict[int, Update]] = defaultdict(dict)
    for seat in delivered:
        update = deliveries[seat.address].update.by_name(spec)
        if seat.role is Role.SERVER and update.log:
            by_log[update.log][context.rank(seat)] = update
    exchange = Exchange(spec, context.assignment(context.workers[0]))
    for digest, updates in by_log.items():
        stored = unpack(blobs.get(digest))
        entries = field(stored, "log", "int64", None, exchange.config.trainers).tolist()
        copies = {name: _copies(exchange, name, updates) for name in exchange.specs}
        if all(copies.values()) and not any(log.LOST in entry for entry in entries):
            break
    else:
        raise UncoveredError(
            "No servers that share one whole log hold every parameter between them."
        )
    start = Snapshot.read(context.attempt.start_model, context.stores.models)
    parts, states = list(start.parts), {}
    for name, number in exchange.part_of.items():
        weights, state = copies[name][0]
        tensors, packed_state = spec.parts[number].read(weights, blobs), blobs.get(state)
        parts[number], states[number] = sink.put(pack(tensors)), sink.put(packed_state)
        _try_a_step(spec, tensors, unpack(packed_state))
    trainers = [deliveries[s.address].update for s in delivered if s.role is Role.TRAINER]
    for number, part in enumerate(spec.parts):
        if part.tensors[0].role == "buffer" and trainers:
            if not all(number in update.parts for update in trainers):
                raise FormatError("A trainer's update lacks its buffers.")
            held = [part.read(update.parts[number], blobs) for update in trainers]
            means = {key: combine("mean", (each[key] for each in held), trim=0) for key in held[0]}
            whole = {each.name: held[0][each.name] for each in part.tensors if each.merge}
            parts[number] = sink.put(spec.arithmetic.pack(means | whole))
    unanimous = len(by_log) == 1 and all(len(set(found)) == 1 for found in copies.values())
    answered_for = log.contributors(entries) <= set(map(context.rank, delivered))
    return Assembly(Snapshot(tuple(parts), states).write(sink), answered_for, unanimous)


def _try_a_step(spec: JobSpec, weights: Tensors, state: Tensors) -> None:
    """No score looks at the optimizer's state, and a bad one would fail every later round."""
    for weight in weights.values():
        weight.grad = torch.zeros_like(weight)
    try:
        optimizer = StageOptimizer(spec.recipe, weights, spec.execution_version)
        optimizer.restore(state)
        optimizer.step(0)
    except Exception as error:  # whatever a stranger's tensors make PyTorch raise
        if isinstance(error, SelfTestError) or is_out_of_memory(error):
            raise  # which says nothing of the server, or of a validator that took its state
        raise FormatError(f"A server's optimizer state is unusable: {error!r:.200}") from None
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise FormatError("A server's weights are not finite, or would not be a step later.")


def _copies(
    exchange: Exchange, name: str, updates: Mapping[int, Update]
) -> list[tuple[Digest, Digest]]:
    """A parameter's weights and optimizer state, from each of its holders that delivered them."""
    number, held = exchange.part_of[name], map(updates.get, exchange.holders[name])
    return [
        (each.parts[number], each.optimizer_state[number])
        for each in held
        if each and number in each.parts and number in each.optimizer_state
    ]
