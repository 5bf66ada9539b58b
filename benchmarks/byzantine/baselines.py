"""The defences that TDML is set beside. They keep no traces, so a plain loop trains for them."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.byzantine.arena import Attempt
from benchmarks.byzantine.league import ABSENT, Defence, Outcome, Tenant
from benchmarks.byzantine.scenario import MOMENTUM, STEPS, Scenario, logits
from tdml.aggregation.rules import combine, select
from tdml.core import Digest, derive_seed
from tdml.core.blobs import DiscardedBlobs, MemoryBlobs
from tdml.protocol.terms import Verdict
from tdml.training.data import join, read_chunk
from tdml.training.parts import Snapshot, write_parts
from tdml.training.stage_round import StageRound, Tensors
from tdml_node.adversaries.rounds import FORGERIES, ROUNDS

LAYERS = (("0.weight", "0.bias"), ("2.weight", "2.bias"))
REMEMBERED_CHANGES = 1500
DIMENSIONS = 3
SEPARATION = 3.0
"""The paper's detector convicts only if the clusters lie this many majority radii apart."""

Changes = Mapping[int, Tensors]


class PlainLoop:
    """SGD on the job's own batches and rates, written out to save autograd's overhead."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._readers = [
            StageRound(scenario.task(1, scenario.start, pipeline, 0, DiscardedBlobs()))
            for pipeline in scenario.pipelines
        ]
        # Runs that keep the same updates out pass through the same models.
        self.change = lru_cache(REMEMBERED_CHANGES)(self._train)
        self.cheat = lru_cache(REMEMBERED_CHANGES // 10)(self._cheat)

    def check(self) -> None:
        """Refuse to stand in for the product's round unless the two agree."""
        scenario = self._scenario
        work = Attempt(scenario, round=2).train(0)
        expected = scenario.change(work.deliveries[0].update.parts, work.blobs)
        found = self.change(2, scenario.start, 0)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)

    def _train(self, number: int, model: Digest, pipeline: int) -> Tensors:
        recipe, start = self._scenario.spec.recipe, self._scenario.weights(model)
        weights = {name: value.clone() for name, value in start.items()}
        velocity = {name: torch.zeros_like(value) for name, value in start.items()}
        for step in range((number - 1) * STEPS, number * STEPS):
            pixels, labels = self._batch(pipeline, step)
            hidden = F.linear(pixels, weights["0.weight"], weights["0.bias"]).relu_()
            error = F.linear(hidden, weights["2.weight"], weights["2.bias"]).softmax(1)
            error.sub_(F.one_hot(labels, error.shape[1])).div_(len(labels))
            blame = (error @ weights["2.weight"]).mul_(hidden.sign())
            for (weight, bias), inputs, gradient in zip(
                LAYERS, (pixels, hidden), (blame, error), strict=True
            ):
                velocity[weight].addmm_(gradient.T, inputs, beta=MOMENTUM)
                velocity[bias].mul_(MOMENTUM).add_(gradient.sum(0))
            rate = recipe.learning_rate(recipe.groups[0], step)
            for name, value in weights.items():
                value.sub_(velocity[name], alpha=rate)
        return {name: value.sub_(start[name]) for name, value in weights.items()}

    def _cheat(
        self, attack: str, number: int, model: Digest, pipeline: int, honest: tuple[int, ...]
    ) -> Tensors:
        """The adversaries' own code, with the same luck as against TDML."""
        scenario, peers = self._scenario, [self.change(number, model, p) for p in honest]
        luck = derive_seed("cheat", scenario.setting.seed, number, pipeline)
        if forge := FORGERIES.get(attack):
            own = self.change(number, model, pipeline)
            torch.default_generator.manual_seed(luck)
            return {n: forge(own[n], torch.stack([peer[n] for peer in peers])) for n in own}
        blobs = MemoryBlobs()
        work = ROUNDS[attack](scenario.task(number, model, pipeline, 0, blobs), "cpu", peers, luck)
        work.begin()
        for segment in range(work.recipe.segments):
            work.run_segment(segment, None)
        return scenario.change(work.write_update(blobs).parts, blobs)

    def _batch(self, pipeline: int, step: int) -> list[Tensor]:
        batch = self._readers[pipeline].batch(step)
        return [batch[column.name] for column in self._scenario.spec.program.columns]


class Mean(Defence):
    """Plain averaging."""

    name = "mean"

    def __init__(self, scenario: Scenario, loop: PlainLoop) -> None:
        super().__init__(scenario)
        self._loop = loop

    def close(self, number: int, start: Tensors, changes: Changes) -> dict[int, Verdict]:
        """Each pipeline's verdict."""
        return dict.fromkeys(changes, Verdict.ACCEPTED)

    def round(self, number: int, model: Digest, tenants: Sequence[Tenant]) -> Outcome:
        scenario, start = self.scenario, self.scenario.weights(model)
        if not _finite(start):
            return Outcome(model, (Verdict.ACCEPTED,) * len(tenants))
        honest = tuple(pipeline for pipeline, tenant in enumerate(tenants) if not tenant.attack)
        changes = {
            pipeline: self._loop.cheat(tenant.attack, number, model, pipeline, honest)
            if tenant.attack
            else self._loop.change(number, model, pipeline)
            for pipeline, tenant in enumerate(tenants)
            if tenant.attack not in ABSENT
        }
        verdicts = self.close(number, start, changes)
        if kept := [changes[p] for p, verdict in verdicts.items() if verdict is Verdict.ACCEPTED]:
            weights = {
                name: value + combine("mean", (change[name] for change in kept), trim=0)
                for name, value in start.items()
            }
            parts = write_parts(scenario.spec.parts, weights, scenario.models)
            model = Snapshot(parts).write(scenario.models)
        return Outcome(model, tuple(verdicts.get(p, Verdict.ABSENT) for p in scenario.pipelines))


class TopK(Mean):
    """The mean of the 7 updates with the lowest validation loss, and nothing else."""

    name = "top-k"

    def close(self, number: int, start: Tensors, changes: Changes) -> dict[int, Verdict]:
        scenario = self.scenario
        fold = scenario.spec.folds[(number - 1) % len(scenario.spec.folds)]
        rows = join([read_chunk(chunk, scenario.folds) for chunk in fold.chunks])
        pixels, labels = (rows[column.name] for column in scenario.spec.program.columns)
        losses = {
            p: float(F.cross_entropy(logits({n: start[n] + c[n] for n in c}, pixels), labels))
            for p, c in changes.items()
        }
        finite = {pipeline: loss for pipeline, loss in losses.items() if np.isfinite(loss)}
        top = select("top-k", finite, scenario.notice.top_k, dict)
        return {p: Verdict.ACCEPTED if p in top else Verdict.OUTRANKED for p in changes}


class Paper(TopK):
    """Top-k, and a low scorer is convicted if 2-means sets one of its projected layers apart.

    2-means always finds a minority, so `SEPARATION` lets it find nobody guilty.
    """

    name = "paper"

    def close(self, number: int, start: Tensors, changes: Changes) -> dict[int, Verdict]:
        verdicts = super().close(number, start, changes)
        finite = [pipeline for pipeline, change in changes.items() if _finite(change)]
        odd = set(changes) - set(finite)
        for layer in LAYERS:
            rows = [torch.cat([changes[p][name].flatten() for name in layer]) for p in finite]
            odd |= {finite[row] for row in _minority(_project(torch.stack(rows)))}
        low = {pipeline for pipeline, verdict in verdicts.items() if verdict is Verdict.OUTRANKED}
        return verdicts | dict.fromkeys(odd & low, Verdict.FRAUD)


def _finite(tensors: Tensors) -> bool:
    return all(bool(tensor.sum().isfinite()) for tensor in tensors.values())


def _project(rows: Tensor) -> np.ndarray:
    """Onto the first principal components."""
    centred = rows - rows.mean(0)
    values, vectors = np.linalg.eigh((centred @ centred.T).double().numpy())
    return vectors[:, -DIMENSIONS:] * np.sqrt(values[-DIMENSIONS:].clip(min=0))


def _minority(points: np.ndarray) -> list[int]:
    """The smaller cluster of the best 2-means, found by trying every split."""
    splits = _splits(len(points))
    sizes = splits.sum(1)
    inside = splits @ points / sizes[:, None]
    outside = ~splits @ points / (len(points) - sizes)[:, None]
    gaps = np.linalg.norm(inside - outside, axis=1)
    best = np.argmax(sizes * (len(points) - sizes) * gaps**2)
    radius = np.sqrt(np.square(points[~splits[best]] - outside[best]).sum(1).mean())
    apart = gaps[best] > SEPARATION * radius and 2 * sizes[best] < len(points)
    return np.flatnonzero(splits[best]).tolist() if apart else []


@cache
def _splits(count: int) -> np.ndarray:
    members = (np.arange(1, 2**count)[:, None] >> np.arange(count) & 1).astype(bool)
    return members[2 * members.sum(1) <= count]
