"""A server in gradient mode: it owns some parameters and their optimizer.

The first server that is still there leads: it alone decides the order of the gradients, and sends
each decision to the others before it answers a trainer. So every replica goes through the same
versions, and the next in line can take over with nothing that a trainer has seen lost. Each
follower passes the decisions on, for a server that has lost the leader while the others have not.
"""

import math
from collections import deque
from itertools import compress
from statistics import median_low

import torch
from torch import Tensor

from tdml.compression import codec
from tdml.core import AbandonedError, Blobs, FormatError
from tdml.core.tensors import unpack
from tdml.modes.parameter_server import log
from tdml.modes.parameter_server.exchange import Exchange, Header, field
from tdml.training.checksums import GradientChecksums
from tdml.training.optimizers import StageOptimizer
from tdml.training.spec import Task
from tdml.training.updates import Update
from tdml.training.work import Channel, Tensors, strip_prefix, with_prefix

MAX_CLIPPED_WEIGHT = 2
"""With `clip_norm`, the most that a gradient counts for, over the median."""
_QUEUED_PUSHES = 2
"""For each trainer. Any more wait in the mailbox, so that no trainer can fill the memory."""


class GradientServer:
    def __init__(self, task: Task, device: str = "cpu") -> None:
        self.task, self._device, self._recipe = task, device, task.spec.recipe
        self._exchange = exchange = Exchange(task.spec, task.assignment)
        self._arithmetic = arithmetic = task.spec.arithmetic
        self._add = arithmetic.operator("add_.Tensor", Tensor.add_)
        self._divide = arithmetic.operator("div.Tensor", torch.div)
        self._rank = task.assignment.stage
        self._held = exchange.held_by(self._rank)
        self._codec = codec(self._recipe.compression)
        self.checksums = GradientChecksums(task)
        self._log: list[log.Entry] = []
        self._applied = self._version = 0
        self._gone: set[int] = set()
        self._resolved = [0] * exchange.config.trainers
        """How many of each trainer's gradients the log has dealt with."""
        self._repeats = [0] * exchange.config.trainers
        """How often each has asked for weights without a gradient, as it does after a failover."""
        self._pushes: dict[int, deque[Tensors]] = {each: deque() for each in exchange.trainers}
        self._pulls: dict[int, Tensors] = {}

    def begin(self) -> None:
        task, snapshot = self.task, self.task.snapshot()
        weights: dict[str, Tensor] = {}
        state: dict[str, Tensor] = {}
        for name in self._held:
            number = self._exchange.part_of[name]
            weights |= task.spec.parts[number].read(snapshot.parts[number], task.models)
            if number in snapshot.optimizer_state:
                state |= unpack(task.models.get(snapshot.optimizer_state[number]))
        self._load(weights, state)

    def restore(self, checkpoint: Tensors) -> None:
        self._load(strip_prefix("w/", checkpoint), strip_prefix("o/", checkpoint))
        self._log, self._resolved = checkpoint["log"].tolist(), checkpoint["resolved"].tolist()
        self._repeats = checkpoint["repeats"].tolist()
        self._applied, self._version, *gone = checkpoint["progress"].tolist()
        self._gone = set(gone)
        for trainer, pushes in self._pushes.items():
            while push := strip_prefix(f"push/{trainer}/{len(pushes)}/", checkpoint):
                pushes.append(push)
            if pull := strip_prefix(f"pull/{trainer}/", checkpoint):
                self._pulls[trainer] = pull

    def checkpoint(self) -> dict[str, Tensor]:
        state = with_prefix("w/", self._weights) | with_prefix("o/", self._optimizer.state())
        for trainer, pushes in self._pushes.items():
            state |= with_prefix(f"pull/{trainer}/", self._pulls.get(trainer, {}))
            for position, push in enumerate(pushes):
                state |= with_prefix(f"push/{trainer}/{position}/", push)
        progress = torch.tensor([self._applied, self._version, *sorted(self._gone)])
        counts = {"resolved": torch.tensor(self._resolved), "repeats": torch.tensor(self._repeats)}
        return state | counts | {"log": self._entries(0), "progress": progress}

    @torch.no_grad()
    def run_segment(self, segment: int, channel: Channel) -> None:
        while self._version < self._exchange.last_version(segment):
            self._answer(channel)
            if not self._advance(channel):
                self._listen(channel)
        if segment == self._recipe.segments - 1:
            for trainer in self._exchange.trainers:  # one that was given up on can still commit
                channel.send(trainer, {"version": torch.tensor(self._version)})

    def write_update(self, blobs: Blobs) -> Update:
        state, weights, states = self._optimizer.state(), {}, {}
        pack = self._arithmetic.pack
        for name in self._held:
            number = self._exchange.part_of[name]
            weights[number] = blobs.put(pack({name: self._weights[name]}))
            own = {key: value for key, value in state.items() if key.partition("/")[2] == name}
            states[number] = blobs.put(pack(own))
        order = blobs.put(pack({"log": self._entries(0)}))
        return Update(weights, optimizer_state=states, log=order)

    def _load(self, weights: Tensors, state: Tensors) -> None:
        self._weights = {name: weights[name].to(self._device, copy=True) for name in self._held}
        version = self.task.spec.execution_version
        self._optimizer = StageOptimizer(self._recipe, self._weights, version)
        self._optimizer.restore(state)

    def _live(self, peers: list[int]) -> list[int]:
        return [peer for peer in peers if peer not in self._gone]

    @property
    def _leader(self) -> int:
        return self._live(self._exchange.servers)[0]

    def _entries(self, first: int) -> Tensor:
        entries = self._log[first:]
        return torch.tensor(entries, dtype=torch.int64).reshape(len(entries), len(self._resolved))

    def _publish(self, first: int, channel: Channel) -> None:
        """First to last, so that whoever leads next has heard the most."""
        for server in self._live(self._exchange.servers):
            if server > self._rank:
                news = {"first": torch.tensor(first), "entries": self._entries(first)}
                channel.send(server, news)

    def _advance(self, channel: Channel) -> bool:
        """Carry out the next entry of the log, if there is one and its gradients are here."""
        if self._applied == len(self._log) and self._leader == self._rank:
            waiting = {n: _header(queue[0]).basis for n, queue in self._pushes.items() if queue}
            live = len({*waiting, *self._live(self._exchange.trainers)})
            if decided := log.next_entry(self._exchange.config, self._version, waiting, live):
                self._log.append(decided)
                self._publish(self._applied, channel)
        if self._applied == len(self._log):
            return False
        entry = self._log[self._applied]
        named = [trainer for trainer in self._pushes if entry[trainer] != log.UNTOUCHED]
        if any(not self._pushes[trainer] for trainer in self._live(named)):
            return False
        taken = {}
        for trainer in named:
            push = self._pushes[trainer].popleft() if self._pushes[trainer] else None
            self._resolved[trainer] += 1
            if entry[trainer] >= 0 and push:
                taken[trainer] = push
            elif entry[trainer] >= 0:
                entry[trainer] = log.LOST
        if taken:
            self._step(taken)
        self._applied, self._version = self._applied + 1, self._version + log.advances(entry)
        return True

    def _step(self, pushes: dict[int, Tensors]) -> None:
        exchange, clip = self._exchange, self._recipe.clip_norm
        code = exchange.code(self._version) if exchange.config.coding else None
        counts = {trainer: self._count(push) for trainer, push in pushes.items()}
        if clip is not None and exchange.counted and any(counts.values()):
            # Or one trainer could take the whole step, and undo the bound that clipping sets.
            most = MAX_CLIPPED_WEIGHT * median_low(filter(None, counts.values()))
            counts = {trainer: min(count, most) for trainer, count in counts.items()}
        every = self._arithmetic.total(counts.values()) or 1
        for name, weight in self._weights.items():
            gradients = {n: self._gradient(push, name) for n, push in pushes.items()}
            if clip is not None:  # an honest trainer has clipped already, and passes unchanged
                gains = {n: code.gain(n) if code else 1.0 for n in pushes}
                gradients = {
                    n: self._clipped(g, 1.01 * clip * gains[n]) for n, g in gradients.items()
                }
            if code:
                total = self._divide(code.decode(gradients, weight.numel()), len(code.assignment))
            else:
                total = torch.zeros_like(weight)
                for trainer, gradient in gradients.items():
                    self._add(total, gradient, alpha=counts[trainer] / every)
            weight.grad = total.to(weight.dtype).view(weight.shape)
        self.checksums.add(self._version, self._weights)
        step = exchange.step(self._version // exchange.per_step)
        self._optimizer.step(step, 1 / exchange.per_step)

    def _clipped(self, gradient: Tensor, limit: float) -> Tensor:
        norm = self._arithmetic.norm(gradient, torch.float64)
        if not math.isfinite(norm):
            return torch.zeros_like(gradient)
        return gradient * (limit / norm) if norm > limit else gradient

    def _count(self, push: Tensors) -> float:
        """What a gradient counts for in the mean."""
        if self._exchange.counted:
            return float(push["count"].nan_to_num(0).clamp(0, 2**53))
        # A loader's short batch can leave a trainer no row.
        least = 0 if self.task.spec.shards[0].batches else 1
        return min(max(_header(push).rows, least), self._recipe.batch_size)

    def _gradient(self, push: Tensors, name: str) -> Tensor:
        if name in self._exchange.tables:
            rows, values = (push[f"{kind}/{name}"].to(self._device) for kind in ("at", "g"))
            return torch.zeros_like(self._weights[name]).index_copy_(0, rows, values)
        spec, encoded = self._exchange.pushed_spec(name), strip_prefix("g/", push)
        return self._codec.decode(name, encoded, spec).to(self._device, copy=True)

    def _answer(self, channel: Channel) -> None:
        """Send weights to each trainer whose gradients have all been dealt with."""
        for trainer, pull in sorted(self._pulls.items()):
            if self._resolved[trainer] >= _header(pull).pushes:
                reply = {"version": torch.tensor(self._version)}
                for name in self._wanted(pull):
                    rows, weight = pull.get(f"rows/{name}"), self._weights[name]
                    reply[f"w/{name}"] = weight if rows is None else weight[rows.to(self._device)]
                channel.send(trainer, reply)
                del self._pulls[trainer]

    def _listen(self, channel: Channel) -> None:
        leader = self._leader
        senders = [n for n, queue in self._pushes.items() if len(queue) < _QUEUED_PUSHES]
        senders = self._live(senders) + [leader] * (leader != self._rank)
        if not senders:
            raise AbandonedError("Every trainer has gone.")
        sender, message = channel.receive_any(senders)
        try:
            if message is None:
                raise FormatError("It has gone.")
            if sender == leader:
                self._hear_leader(message, channel)
            else:
                self._hear_trainer(sender, message)
        except FormatError:
            self._gone.add(sender)
            self._pulls.pop(sender, None)
            if sender == leader and self._leader == self._rank:
                self._publish(0, channel)  # the others may have heard less of the old leader

    def _hear_leader(self, message: Tensors, channel: Channel) -> None:
        first = int(field(message, "first", "int64"))
        entries = field(message, "entries", "int64", None, len(self._resolved))
        if not 0 <= first <= (known := len(self._log)):
            raise FormatError("The leader's log has a gap.")
        if news := entries[known - first :].tolist():
            self._log += news
            self._publish(known, channel)

    def _hear_trainer(self, trainer: int, message: Tensors) -> None:
        """Only what has been checked is kept, since a checkpoint holds all that is."""
        exchange = self._exchange
        pull = {
            "header": field(message, "header", "int64", len(Header._fields)),
            "wants": field(message, "wants", "bool", len(exchange.specs)),
        }
        if not set(wanted := self._wanted(pull)) <= set(self._held):
            raise FormatError("The trainer asks for weights that another server holds.")
        for name in wanted:
            if name in exchange.tables:
                pull[f"rows/{name}"] = self._rows(message, "rows/", name)
        pushed = self._resolved[trainer] + len(self._pushes[trainer])
        if pushed > exchange.final_version or self._repeats[trainer] > len(exchange.servers):
            raise FormatError("The trainer sends more messages than a round has.")
        if _header(pull).pushes > pushed:
            push = {"header": pull["header"]}
            if exchange.counted:
                push["count"] = field(message, "count", "float64")
            for name in self._held:
                push |= self._checked_gradient(message, name)
            self._pushes[trainer].append(push)
        else:
            self._repeats[trainer] += 1
        if wanted:
            self._pulls[trainer] = pull

    def _checked_gradient(self, message: Tensors, name: str) -> Tensors:
        if name in self._exchange.tables:
            spec, rows = self._exchange.specs[name], self._rows(message, "at/", name)
            values = field(message, f"g/{name}", spec.dtype, len(rows), *spec.shape[1:])
            return {f"at/{name}": rows, f"g/{name}": values}
        spec = self._exchange.pushed_spec(name)
        self._codec.decode(name, strip_prefix("g/", message), spec)
        return {f"g/{key}": message[f"g/{key}"] for key in self._codec.specs(name, spec)}

    def _rows(self, message: Tensors, kind: str, name: str) -> Tensor:
        rows = field(message, kind + name, "int64", None)
        size = self._exchange.specs[name].shape[0]
        if not ((rows >= 0) & (rows < size)).all() or not (rows.diff() > 0).all():
            raise FormatError(f"The message names rows that {name} does not have, or one twice.")
        return rows

    def _wanted(self, pull: Tensors) -> list[str]:
        return list(compress(self._exchange.specs, pull["wants"].tolist()))


def _header(message: Tensors) -> Header:
    return Header(*message["header"].tolist())
