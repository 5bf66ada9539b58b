"""A trainer in gradient mode: compute a gradient, push it, pull the weights, and go again."""

from dataclasses import replace

import torch
from msgspec import structs
from torch import Tensor

from tdml.compression import ErrorFeedback, codec
from tdml.core import AbandonedError, Blobs, FormatError
from tdml.core.tensors import whole
from tdml.graph.runtime.distributed import laid_out_like
from tdml.modes.parameter_server.exchange import Exchange, Header, field
from tdml.training.spec import Task
from tdml.training.stage_round import StageRound
from tdml.training.updates import Update
from tdml.training.work import Channel, Tensors, strip_prefix, with_prefix


class GradientTrainer:
    """Its update is its buffers; its gradients are in its trace."""

    def __init__(self, task: Task, device: str = "cpu") -> None:
        self.task, self._exchange = task, Exchange(task.spec, task.assignment)
        self._rank, self._shards = task.assignment.stage, task.assignment.shards
        alone = structs.replace(task.assignment, stage=0, peers=())
        self.round = StageRound(replace(task, assignment=alone), device)
        self.checksums = self.round.checksums
        self._feedback = ErrorFeedback(codec(task.spec.recipe.compression, task.spec.arithmetic))
        self._version = self._pushes = 0
        self._finished = False
        self._gone: set[int] = set()

    def begin(self) -> None:
        self.round.begin()

    def restore(self, checkpoint: Tensors) -> None:
        self.round.restore(checkpoint)
        self._feedback.restore(strip_prefix("owed/", checkpoint))
        self._version, self._pushes, finished, *gone = checkpoint["progress"].tolist()
        self._finished, self._gone = bool(finished), set(gone)

    def checkpoint(self) -> dict[str, Tensor]:
        progress = [self._version, self._pushes, self._finished, *sorted(self._gone)]
        own = with_prefix("owed/", self._feedback.residuals) | {"progress": torch.tensor(progress)}
        return self.round.checkpoint() | own

    def run_segment(self, segment: int, channel: Channel) -> None:
        while not self._finished and self._version < self._exchange.last_version(segment):
            # A code needs every trainer on one step. Otherwise a late one skips none of its rows.
            count = self._version if self._exchange.config.coding else self._pushes
            step = self._exchange.step(count)
            gradients = self._encode(step, channel)
            self._pushes += 1
            header = {"header": Header(self._pushes, self._version, self.round.rows(step)).tensor()}
            if self._exchange.counted:
                header["count"] = torch.tensor(self.round.last_count, dtype=torch.float64)
            self._push_and_pull(header, gradients, self._touched(step + 1), channel)

    def write_update(self, blobs: Blobs) -> Update:
        pack = self.task.spec.arithmetic.pack
        buffers = {
            number: blobs.put(pack({t.name: self.round.state[t.name] for t in part.tensors}))
            for number, part in enumerate(self.task.spec.parts)
            if part.tensors[0].role == "buffer"
        }
        return Update(buffers, train_loss=self.round.train_loss)

    def _encode(self, step: int, channel: Channel) -> dict[str, Tensors]:
        """What travels for each parameter."""
        exchange, by_shard = self._exchange, {}
        for shard in self._shards:
            self.round.shard = shard
            self.round.compute_gradients(step, channel)
            by_shard[shard] = self.round.take_gradients()
        code = exchange.code(self._version) if exchange.config.coding else None
        touched, encoded = self._touched(step), {}
        for name in exchange.specs:
            own = by_shard[self._shards[0]][name]
            if name in touched:
                encoded[name] = {f"at/{name}": touched[name], f"g/{name}": own[touched[name]]}
                continue
            if code:
                own = code.encode(self._rank, {n: g[name].reshape(-1) for n, g in by_shard.items()})
            encoded[name] = with_prefix("g/", self._feedback.encode(name, own))
        return dict(encoded)

    def _touched(self, step: int) -> dict[str, Tensor]:
        """The rows of each sparse table that a step's batch can look up."""
        batches, touched = self.round.micro_batches(step) if self._exchange.tables else [], {}
        for name, columns in self._exchange.tables.items():
            indices = [batch[column].reshape(-1).long() for batch in batches for column in columns]
            rows = torch.cat(indices or [torch.arange(0)]).unique()
            touched[name] = rows[(rows >= 0) & (rows < self._exchange.specs[name].shape[0])]
        return touched

    def _push_and_pull(
        self, header: Tensors, gradients: dict[str, Tensors], rows: Tensors, channel: Channel
    ) -> None:
        exchange, versions = self._exchange, []
        lacking = list(exchange.specs)
        while lacking and not self._finished:
            asked = self._sources(lacking)
            # Last to first: the leader is the first, so what it has seen, every replica has.
            for server in reversed([each for each in exchange.servers if each not in self._gone]):
                message = {**header, "wants": self._mask(asked.get(server, []))}
                message |= {f"rows/{n}": rows[n] for n in asked.get(server, []) if n in rows}
                for name in exchange.held_by(server) if gradients else ():
                    message |= gradients[name]
                if gradients or server in asked:
                    channel.send(server, message)
            gradients, lacking = {}, []
            for server, names in asked.items():
                try:
                    _, reply = channel.receive_any([server])
                    versions.append(self._take_weights(reply, names, rows))
                except FormatError:
                    self._gone.add(server)
                    lacking += names
                if self._finished:  # or one server could keep it from committing
                    break
        self._version = min(versions)

    def _sources(self, names: list[str]) -> dict[int, list[str]]:
        """Whom to ask for each parameter: its first holder that is still there."""
        asked: dict[int, list[str]] = {}
        for name in names:
            live = [server for server in self._exchange.holders[name] if server not in self._gone]
            if not live:
                raise AbandonedError(f"Every server that holds {name} has gone.")
            asked.setdefault(live[0], []).append(name)
        return dict(sorted(asked.items()))

    def _mask(self, names: list[str]) -> Tensor:
        chosen = set(names)
        return torch.tensor([name in chosen for name in self._exchange.specs])

    @torch.no_grad()
    def _take_weights(self, reply: Tensors | None, names: list[str], rows: Tensors) -> int:
        if reply is None:
            raise FormatError("The server has gone.")
        version = int(field(reply, "version", "int64"))
        if version >= self._exchange.final_version:
            self._finished = True
            return version
        for name in names:
            spec, held = self._exchange.specs[name], self.round.state[name]
            shape = (len(rows[name]), *spec.shape[1:]) if name in rows else spec.shape
            value = field(reply, f"w/{name}", spec.dtype, *shape).to(self.round.device)
            if name in rows:
                value = whole(held).index_copy_(0, rows[name].to(value.device), value)
            held.copy_(laid_out_like(held, value))
        return version
