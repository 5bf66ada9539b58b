"""One stage's work in one round: micro-batches forwards and backwards, then the optimizer."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain

import torch
from msgspec import structs
from torch import Tensor

from tdml.core import Blobs, FormatError, derive_seed, encode
from tdml.core.tensors import TensorSpec, unpack, whole
from tdml.graph.runtime.card_kernels import set_card_precision
from tdml.graph.runtime.distributed import build_stage
from tdml.graph.shapes import BatchShape
from tdml.graph.weighting import Piece, counts_in, data_counts, totals_of
from tdml.training.batching import Reader, open_shard, shapes_at
from tdml.training.checksums import GradientChecksums
from tdml.training.data import Batch, Shard
from tdml.training.gradients import PortableGradients, StageGradients, gradient_of
from tdml.training.optimizers import StageOptimizer
from tdml.training.spec import Task, span_of
from tdml.training.state_codec import StateCodec, split_residuals
from tdml.training.update_encoder import UpdateEncoder
from tdml.training.updates import Update, carried_by
from tdml.training.work import StageChannel, Tensors, strip_prefix, with_prefix


class StageRound:
    """The `Work` of a stage in local-steps mode, on which the other modes build."""

    def __init__(self, task: Task, device: str = "cpu") -> None:
        spec, assignment = task.spec, task.assignment
        self.task, self.recipe, self.device = task, spec.recipe, device
        self.number, self.stages = assignment.stage, len(assignment.cuts)
        self.arithmetic = spec.arithmetic
        span = span_of(assignment.cuts, self.number)
        self.stage = build_stage(spec.program, spec.graph, *span, device, self.arithmetic)
        set_card_precision(device, spec.execution_version)
        self.shard = assignment.pipeline
        """Where its rows and its random numbers come from."""
        self.checksums = GradientChecksums(task)
        self._readers: dict[int, Reader] = {}
        self.state: dict[str, Tensor] = {}
        self.last_count = 0.0
        """In the last stage, the loss's denominator in the latest step, if the data decides it."""
        self._round_count = 0.0
        self._residuals: Tensors | None = None
        last = self.number == self.stages - 1
        self._reports_loss = last and spec.execution_version > 1
        self._loss_sum, self._scored_steps, self._step_loss = 0.0, 0.0, 0.0
        self._counts = counts_in(spec.graph) if last else []
        self._weighed_by = next(iter(data_counts(spec.graph)), None) if last else None
        self._described = {tensor.name: tensor for tensor in spec.program.tensors}
        self._holders = {
            tensor.name: spec.holders(part, assignment.cuts)
            for part in spec.parts
            for tensor in part.tensors
            if tensor.role == "trainable"
        }

    def begin(self) -> None:
        """Start from the round's model, and from the state that the stage carries."""
        stored, residuals = split_residuals(
            self.starting_state() if self.recipe.carry_state else {}
        )
        # As views they would hold all of the state's bytes until the round ends.
        self._residuals = {key: value.clone() for key, value in residuals.items()}
        encoder, model = self.update_encoder(), self.starting_tensors(skip={})
        self._load((name, encoder.with_head_start(name, value)) for name, value in model)
        for key, value in self._states.decode(stored) if self.recipe.keeps_optimizer else ():
            self._optimizer.restore({key: value})

    def restore(self, checkpoint: Tensors) -> None:
        """Carry on from what `checkpoint()` gave."""
        weights = strip_prefix("w/", checkpoint)
        expected = {name: self._described[name].spec for name in self._mutable}
        if {name: TensorSpec.of(tensor) for name, tensor in weights.items()} != expected:
            raise FormatError("The checkpoint does not hold this stage's weights.")
        self._load(chain(weights.items(), self.starting_tensors(skip=weights)))
        self._optimizer.restore(strip_prefix("o/", checkpoint))
        self._round_count = float(checkpoint.get("count", 0))
        self._loss_sum, self._scored_steps = checkpoint.get("loss", torch.zeros(2)).tolist()

    def checkpoint(self) -> dict[str, Tensor]:
        weights = {f"w/{name}": self.state[name].detach() for name in self._mutable}
        if self._weighed_by:
            weights["count"] = torch.tensor(self._round_count, dtype=torch.float64)
        if self._reports_loss:
            weights["loss"] = torch.tensor(
                [self._loss_sum, self._scored_steps], dtype=torch.float64
            )
        return weights | with_prefix("o/", self._optimizer.state())

    def run_segment(self, segment: int, channel: StageChannel) -> None:
        for step in self.recipe.steps_of(self.task.assignment.round, segment):
            self.run_step(step, channel)

    def run_step(self, step: int, channel: StageChannel) -> None:
        if self.shapes(step):
            self.compute_gradients(step, channel)
            self._optimizer.step(step)

    def compute_gradients(self, step: int, channel: StageChannel) -> None:
        shapes, reads_rows = self.shapes(step), self.stage.columns or self._counts
        batches = self.micro_batches(step) if reads_rows else [Batch()] * len(shapes)
        totals, self._step_loss = self._count(batches, shapes), 0.0
        in_flight: deque[tuple[Tensors, Tensors, BatchShape]] = deque()
        # One forward, one backward: a stage holds only as many micro-batches as follow it.
        depth = self.stages - self.number
        for micro, (batch, shape) in enumerate(zip(batches, shapes, strict=True)):
            columns = {
                name: batch[name].to(self.device, copy=len(shapes) > 1)
                for name in self.stage.columns
            }
            inputs, outputs = self._forward(columns, shape, self._seed(step, micro), channel)
            in_flight.append((inputs, outputs, shape))
            if len(in_flight) == depth:
                self._backward(*in_flight.popleft(), totals, channel)
        while in_flight:
            self._backward(*in_flight.popleft(), totals, channel)
        self._scored_steps += bool(shapes)
        self._gradients.coalesce()
        self.stage.sync_gradients(self.state)
        if shapes:
            self.checksums.add(step, self._parameters, self._step_loss)
        self._gradients.sum_tied(channel)
        if self.recipe.clip_norm is not None:
            self._gradients.clip(self.recipe.clip_norm, channel)

    @torch.no_grad()
    def infer(self, batch: Batch, shape: BatchShape, seed: int, channel: StageChannel) -> Tensors:
        """Run a batch forwards only. The last stage gets the graph's outputs, and the rest none."""
        columns = {name: batch[name].to(self.device) for name in self.stage.columns}
        _, outputs = self._forward(columns, shape, seed, channel)
        return outputs if self.number == self.stages - 1 else {}

    def take_gradients(self) -> dict[str, Tensor]:
        """Hand the gradients over, in place of an optimizer's step."""
        taken = {}
        for name, parameter in self._parameters.items():
            taken[name], parameter.grad = whole(gradient_of(parameter)).cpu(), None
        return taken

    def write_update(self, blobs: Blobs) -> Update:
        spec, assignment, snapshot = self.task.spec, self.task.assignment, self.task.snapshot()
        digests, pack, encoder = {}, self.arithmetic.pack, self.update_encoder()
        held, owned = (f(assignment.cuts, self.number) for f in (spec.held_parts, spec.owned_parts))
        # Every holder of a tied weight needs its residual, to begin the next round alike.
        for number in held if self.recipe.error_feedback else owned:
            if (part := spec.parts[number]).mutable:
                start = part.read(snapshot.parts[number], self.task.models)
                encoded = encoder.encode(part, start, self.state)
                if number in owned:
                    digests[number] = blobs.put(pack(encoded))
        carried = self.task.carried
        stored = self._states.encode(self.ending_state(), assignment) | encoder.residuals
        state = carried.put(pack(stored)) if self.recipe.carry_state else None
        if handed_in := self.recipe.hands_in_state(assignment.round):
            blobs.put(pack(stored))
        update = self.with_claims(Update(digests, carried=state, state_handed_in=handed_in))
        if state:
            carried.put(encode(update))  # the chain has its digest, and so leads to the state
        return update

    def with_claims(self, update: Update) -> Update:
        """The update, with all that it says of the rows."""
        rows = own_rows.rows if (own_rows := self.task.own_rows) else 0
        count = self._claimed_count()
        return structs.replace(update, rows=rows, count=count, train_loss=self.train_loss)

    def update_encoder(self) -> UpdateEncoder:
        """No step changes the residuals, so no checkpoint holds them."""
        if self._residuals is None and self.recipe.error_feedback:
            _, self._residuals = split_residuals(self.starting_state())
        return UpdateEncoder(self.task, self._states, self._residuals or {})

    def rows(self, step: int) -> int:
        return sum(shape.rows for shape in self.shapes(step))

    def shapes(self, step: int) -> list[BatchShape]:
        return shapes_at(self.recipe, self._rows, step)

    def micro_batches(self, step: int) -> list[Batch]:
        if (number := self.shard) not in self._readers:
            program, data = self.task.spec.program, self.task.data
            self._readers[number] = open_shard(self.recipe, program, self._rows, number, data)
        return self._readers[number](step)

    def starting_tensors(self, skip: Tensors) -> Iterator[tuple[str, Tensor]]:
        """The stage's tensors in the round's model, a part at a time."""
        spec, snapshot = self.task.spec, self.task.snapshot()
        for number in spec.held_parts(self.task.assignment.cuts, self.number):
            part = spec.parts[number]
            if part.tensors[0].name not in skip:
                yield from part.read(snapshot.parts[number], self.task.models).items()

    def starting_state(self) -> Tensors:
        """As it is stored: from the round before, or else whatever the job began with."""
        task, place = self.task, self.task.assignment
        if place.previous_update:
            return unpack(task.carried.get(carried_by(place.previous_update, task.carried)))
        given = task.snapshot().state_for(place.pipeline)
        held = task.spec.held_parts(place.cuts, self.number)
        blobs = (task.models.get(given[number]) for number in held if number in given)
        return {key: value for blob in blobs for key, value in unpack(blob).items()}

    def ending_state(self) -> Tensors:
        """The optimizer's, if the next round goes on from it."""
        return self._optimizer.state() if self.recipe.keeps_optimizer else {}

    @property
    def train_loss(self) -> float | None:
        """In the last stage, the mean over the steps of this round so far."""
        known = self._reports_loss and self._scored_steps and math.isfinite(self._loss_sum)
        return self._loss_sum / self._scored_steps if known else None

    @property
    def _rows(self) -> Shard:
        return self.task.own_rows or self.task.spec.shards[self.shard]

    @cached_property
    def _states(self) -> StateCodec:
        return StateCodec(self.task.spec)

    @cached_property
    def _mutable(self) -> list[str]:
        return [name for name in self.stage.tensors if self._described[name].role != "frozen"]

    def _seed(self, step: int, micro: int) -> int:
        recipe = self.recipe
        if self.task.spec.execution_version == 1:
            return derive_seed(recipe.seed, self.task.assignment.round, self.shard, step, micro)
        return derive_seed(recipe.seed, self.shard, recipe.first_step + step, micro)

    def _load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self.state = {}  # so that the old weights are freed first
        for name, tensor in tensors:
            self.state[name] = self._prepare(name, tensor)
        self._parameters = {
            name: self.state[name].requires_grad_() for name in self._holders if name in self.state
        }
        kind = PortableGradients if self.arithmetic.portable else StageGradients
        self._gradients = kind(
            self._parameters, self._holders, self.number, self.stages, self.arithmetic
        )
        version = self.task.spec.execution_version
        self._optimizer = StageOptimizer(self.recipe, self._parameters, version)

    def _prepare(self, name: str, tensor: Tensor) -> Tensor:
        return self.stage.prepare(name, tensor)

    def _count(self, batches: list[Batch], shapes: list[BatchShape]) -> Mapping[str, float]:
        """The batch's denominators, which are needed before its first piece goes backwards."""
        self.last_count = 0.0
        totals: dict[str, float] = {"rows": sum(s.rows for s in shapes), "pieces": len(shapes)}
        if not self._counts or not shapes:
            return totals
        pieces = [
            Piece(self.stage.peek(self._counts, self.state, batch), shape.rows)
            for batch, shape in zip(batches, shapes, strict=True)
        ]
        totals |= totals_of(pieces)
        if self._weighed_by:
            self.last_count = pieces[0].divisor(self._weighed_by, totals[self._weighed_by])
            self._round_count += self.last_count
        return totals

    def _claimed_count(self) -> float | None:
        """A trainer with rows of its own counts for all of them, however many it has read."""
        if not self._weighed_by or not math.isfinite(self._round_count):
            return None
        if own_rows := self.task.own_rows:
            steps = self.recipe.steps_in(self.task.assignment.round)
            return self._round_count * own_rows.rows / sum(map(self.rows, steps))
        return self._round_count

    def _forward(
        self, columns: Batch, shape: BatchShape, seed: int, channel: StageChannel
    ) -> tuple[Tensors, Tensors]:
        inputs = {}
        if self.number:
            received = channel.receive(self.number - 1, self.stage.inputs(shape))
            # Copied, because kernels round differently when a buffer is aligned differently.
            inputs = {name: value.to(self.device, copy=True) for name, value in received.items()}
            for name in self.stage.differentiable_inputs:
                inputs[name].requires_grad_()
        outputs = self.stage.forward(self.state, columns, inputs, shape, seed)
        if self.number < self.stages - 1:
            channel.send(self.number + 1, {name: value.detach() for name, value in outputs.items()})
        return inputs, outputs

    def _backward(
        self,
        inputs: Tensors,
        outputs: Tensors,
        shape: BatchShape,
        totals: Mapping[str, float],
        channel: StageChannel,
    ) -> None:
        if self.number == self.stages - 1:
            shares = self._shares(Piece(outputs, shape.rows), totals)
            terms = [t if share == 1 else t * share for t, share in shares if t.requires_grad]
            if terms:
                _backward_in_order(terms)
            if self._reports_loss:
                loss = self.arithmetic.total(float(term.detach()) * share for term, share in shares)
                self._loss_sum, self._step_loss = self._loss_sum + loss, self._step_loss + loss
            has_loss = bool(shares)
        else:
            names = self.stage.differentiable_outputs
            specs = {name: self.stage.outputs(shape)[name] for name in names}
            gradients, has_loss = self._gradients.receive(specs, channel)
            if live := [
                name for name in names if name in gradients and outputs[name].requires_grad
            ]:
                _backward_in_order(
                    [outputs[name] for name in live],
                    [gradients[name].to(self.device, copy=True) for name in live],
                )
        self._gradients.end_pass(has_loss)
        if self.number:
            owed = {name: inputs[name] for name in self.stage.differentiable_inputs}
            self._gradients.send(owed, has_loss, channel)

    def _shares(self, piece: Piece, totals: Mapping[str, float]) -> list[tuple[Tensor, float]]:
        """The terms of a micro-batch's loss, each with its factor in the step's."""
        recipe = self.recipe
        # Pipelines are averaged, so a plain sum makes up for having only a share of the batch.
        if recipe.micro_weights is None:
            return list(piece.shares(totals, recipe.batch_shares))
        count = totals["pieces"] if recipe.micro_weights == "equal" else recipe.micro_batches
        alone = piece.shares(piece.counts(), recipe.batch_shares)
        return [(term, share / count) for term, share in alone]


def _backward_in_order(outputs: list[Tensor], gradients: list[Tensor] | None = None) -> None:
    """Autograd gives a card a thread of its own, which would race with the nodes on the CPU."""
    with torch.autograd.set_multithreading_enabled(False):
        torch.autograd.backward(outputs, gradients)
