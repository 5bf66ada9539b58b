"""`mode="gradient"`."""

from collections.abc import Mapping

from msgspec import structs

from tdml.core import Blobs, Digest, FormatError, JobError, TdmlError
from tdml.judging.combiner import Assessment, Combination, Combiner, Inspection
from tdml.judging.context import Deliveries
from tdml.modes.base import Layout, Mode, Settings
from tdml.modes.parameter_server.assembly import Assembly, UncoveredError, assemble
from tdml.modes.parameter_server.config import ParameterServerConfig, configure
from tdml.modes.parameter_server.exchange import Exchange
from tdml.modes.parameter_server.placement import ParameterServerPlacement
from tdml.modes.parameter_server.server import GradientServer
from tdml.modes.parameter_server.trainer import GradientTrainer
from tdml.modes.volumes import Volumes, bytes_of, mutable_bytes, optimizer_bytes
from tdml.proof.executor import STORE_FAULTS
from tdml.protocol.metadata import GradientNotice, Notice
from tdml.protocol.terms import Terms
from tdml.training.evaluation import Score
from tdml.training.parts import Snapshot
from tdml.training.recipe import Recipe
from tdml.training.sizes import update_bytes
from tdml.training.spec import Cuts, Task
from tdml.training.work import Tensors, Work

REGRESSION = 0.1
"""A loss that rises by more than this share of itself in one round has every seat replayed."""


class _Combiner(Combiner):
    """A gradient cannot be taken back out, so a round with a fault in it is rolled back."""

    def combine(
        self, deliveries: Deliveries, losses: Mapping[int, float], sink: Blobs
    ) -> Combination | str:
        built = self.executor.run(assemble, self.context, deliveries, sink)
        untraced = "the model holds gradients from a trainer that left no trace"
        return self._if_traced(built, deliveries) or untraced

    def assess(
        self, deliveries: Deliveries, inspections: Mapping[int, Inspection], start: Score
    ) -> Assessment:
        context = self.context
        try:
            built = self.executor.run(assemble, context, deliveries, context.stores.models)
        except FormatError as error:
            excused = isinstance(error, UncoveredError) and len(deliveries) < len(context.workers)
            return Assessment() if excused else self.suspect_all(str(error))
        candidate, before = self._if_traced(built, deliveries), start.loss
        try:
            after = self.score(built.model, [context.fold]).loss
        except STORE_FAULTS:
            raise
        except TdmlError:  # hostile weights can make an operator raise; the audit says whose fault
            after = None
        if after is None or (before is not None and after > before + REGRESSION * abs(before)):
            return self.suspect_all(f"the validation loss went from {before} to {after}", candidate)
        if not built.unanimous:
            return self.suspect_all("the replicas disagree", candidate)
        return Assessment(candidate=candidate)

    def _if_traced(self, built: Assembly, deliveries: Deliveries) -> Combination | None:
        pipelines = self.delivered_pipelines(deliveries)
        return Combination(pipelines, built.model) if built.answered_for else None


class ParameterServer(Mode):
    label, first_version, elastic = "gradient mode", 1, True
    settings = frozenset(
        {"mode", "servers", "replicas", "consistency", "backup_workers", "coding", "audit_rate"}
        | {"epochs", "global_batch_size"}
    )
    single_by_default = False
    placement_type, combiner_type = ParameterServerPlacement, _Combiner
    config_type = ParameterServerConfig
    config: ParameterServerConfig

    @classmethod
    def check_settings(cls, job: Settings) -> None:
        for name in ("backup_workers", "coding"):
            if job.consistency != "sync" and getattr(job, name) is not None:
                raise JobError(f'{name} has no meaning unless consistency="sync". Leave it out.')
        if job.pipelines:
            configure(job, job.pipelines, job.servers or job.pipelines)

    @classmethod
    def most_pipelines(cls, servers: int, trainers: int, stages: int) -> int:
        """A server takes several trainers."""
        return trainers

    @classmethod
    def adapt(
        cls, job: Settings, layout: Layout, recipe: Recipe, state: Tensors
    ) -> tuple[Layout, Recipe, Tensors]:
        if "SparseAdam" in recipe.optimizers:
            raise JobError(
                'The optimizer SparseAdam does not work with mode="gradient". Use Adam, or leave '
                "mode out."
            )
        return layout, recipe, state

    @classmethod
    def lay_out(cls, job: Settings, pipelines: int, servers: int) -> Layout:
        config = configure(job, pipelines, servers)
        return Layout(config.shard_count, config.servers, config)

    def rules(self, terms: Terms, notice: Notice) -> dict[str, bool]:
        seated = self.config.servers == terms.pipelines <= self.config.trainers
        return super().rules(terms, notice) | {
            "has another number of servers than its terms, or too few trainers": seated,
            "is in gradient mode, yet has stages": notice.stages == len(self.spec.blocks) == 1,
        }

    def announced(self, notice: Notice) -> Notice:
        config, code = self.config, self.config.coding
        gradient = GradientNotice(
            trainers=config.trainers,
            replicas=config.replicas,
            synchronous=config.synchronous,
            backup_workers=config.backup_workers,
            max_staleness=config.max_staleness,
            coding=f"{code.family}:{code.scheme}:{code.m}" if code else None,
        )
        return structs.replace(super().announced(notice), gradient=gradient)

    def first_snapshot(self, parts: tuple[Digest, ...], state: dict[int, Digest]) -> Snapshot:
        return Snapshot(parts, state)

    def work(self, task: Task, device: str) -> Work:
        serves = task.assignment.stage >= self.config.trainers
        return (GradientServer if serves else GradientTrainer)(task, device)

    def model_blobs(self, task: Task, snapshot: Snapshot) -> list[Digest]:
        rank = task.assignment.stage
        if rank < self.config.trainers:
            return snapshot.digests_of(self.spec.held_parts(task.assignment.cuts, 0), {})
        exchange = Exchange(self.spec, task.assignment)
        held = [exchange.part_of[name] for name in exchange.held_by(rank)]
        return snapshot.digests_of(held, snapshot.optimizer_state)

    def trainer_volumes(self, cuts: Cuts, stage: int, notice: Notice, pipelines: int) -> Volumes:
        """A table with sparse gradients counts in full, though only some of its rows travel."""
        spec, steps = self.spec, self.spec.recipe.steps_per_round
        model, weights = mutable_bytes(spec), bytes_of(spec, None, "trainable")
        return Volumes(
            update=model - weights,
            download=model,
            model=model,
            checkpoint=model + weights * bool(spec.recipe.compression),
            sent=steps * self.config.replicas * update_bytes(spec),
            received=steps * weights,
        )

    def server_volumes(self) -> Volumes:
        """Those of an average server. One that draws a large tensor has more."""
        spec, config = self.spec, self.config
        pushes = spec.recipe.steps_per_round * config.trainers
        weights = bytes_of(spec, None, "trainable")
        held = (weights + optimizer_bytes(spec)) * config.replicas // config.servers
        return Volumes(
            update=held,
            download=held,
            model=held,
            checkpoint=held,
            sent=pushes * weights // config.servers,
            received=pushes * update_bytes(spec) * config.replicas // config.servers,
        )

    def round_model_bytes(self, notice: Notice) -> int:
        return mutable_bytes(self.spec) + optimizer_bytes(self.spec)

    def max_update_blobs(self, task: Task) -> int:
        return 2 * len(self.spec.parts) + 1

    def blob_limit_bytes(self) -> int:
        """A server's checkpoint also holds the gradients in its queue."""
        queued = (4 + 4 * self.config.trainers) * self.spec.state_bytes + 2**20
        return max(super().blob_limit_bytes(), queued)
