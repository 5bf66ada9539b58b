"""What to train, on what, how, and for how much."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Self

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from tdml.arithmetic.native import ADAGRAD_START
from tdml.core.defaults import DefaultFloat, DefaultInt, DefaultStr, is_given
from tdml.core.versions import AuditName, PortableName
from tdml.protocol.metadata import Replay
from tdml.training.recipe import LATER_OPTIMIZERS, Schedule
from tdml_client.data.rows import Data
from tdml_client.differences import warn_of_autocast
from tdml_client.settings import check_settings, optimizers_of


@dataclass(frozen=True, eq=False)
class Job:
    """A training job. docs/reference/sdk.md describes each setting.

    Settings are checked here; the model and the data are read and checked by `Client.submit`,
    before any money moves. Either raises `JobError`.
    """

    model: nn.Module = field(repr=False)
    _: KW_ONLY
    train: Data = field(repr=False)
    loss: Callable[..., Tensor] | None = field(repr=False)
    validation: Data = field(default=None, repr=False)
    optimizer: Optimizer | Sequence[Optimizer] | None = field(default=None, repr=False)
    name: str | None = None

    epochs: int | None = None
    global_batch_size: int | None = None
    batch_size: int = DefaultInt(64)
    rounds: int = DefaultInt(10)
    steps_per_round: int | None = None
    micro_batches: int = 1
    lr_schedule: Schedule | LRScheduler | Sequence[LRScheduler] | None = None
    lr_interval: str = DefaultStr("step")
    warmup_steps: int = 0
    clip_norm: float | None = None
    seed: int = 0
    optimizer_state: str = DefaultStr("keep")

    metrics: Mapping[str, Callable[..., Any]] | None = field(default=None, repr=False)
    patience: int | None = None
    keep: str = "last"

    pipelines: int | None = None
    quorum: int | None = None
    stages: int | Literal["auto"] = 1
    aggregator: str = DefaultStr("top-k")
    top_k: int | None = None
    outer_lr: float | None = None
    outer_momentum: float = DefaultFloat(0.0)
    compression: str | None = None

    mode: str = "local-steps"
    servers: int | None = None
    replicas: int = 2
    consistency: Literal["sync", "async"] | int = "sync"
    backup_workers: int | None = None
    coding: str | None = None

    epsilon: float | None = None
    delta: float | None = None
    max_grad_norm: float = DefaultFloat(1.0)

    arithmetic: Literal["native"] | PortableName = "native"
    audit: Literal["segments"] | AuditName = "segments"
    audit_rate: float = 0.1
    max_update_norm: float | None = None
    replay: Replay = "exact"
    validator: str | None = None
    standby: str | bool | None = None
    panel: Sequence[str] | None = None
    allow: Sequence[str] | None = None

    budget: int | str = "1 ether"
    bond: int | str | None = None
    round_timeout: float | None = DefaultFloat(600)
    hire_timeout: float | None = None
    appeal_window: float | None = None

    def __post_init__(self) -> None:
        check_settings(self, mode_name(self))
        warn_of_autocast(self)

    @classmethod
    def from_trainer(cls, trainer: Any, **settings: Any) -> Self:
        """The job that does what a `transformers.Trainer` would, if `train()` were called now.

        `settings` are a job's own, such as `pipelines` or `budget`.
        See docs/how-to/bring-your-script.md.
        """
        from tdml_client.integrations.huggingface.job import settings_for

        return cls(**settings_for(trainer, settings))

    @classmethod
    def from_lightning(
        cls,
        module: nn.Module,
        *,
        train: Any = None,
        validation: Any = None,
        datamodule: Any = None,
        trainer: Any = None,
        epochs: int | None = None,
        **settings: Any,
    ) -> Self:
        """The job that does what `trainer.fit(module, train, validation, datamodule)` would now.

        Give `epochs`, a `trainer`, or both. `settings` are a job's own.
        See docs/how-to/bring-your-script.md.
        """
        from tdml_client.integrations.lightning.job import settings_for

        return cls(
            **settings_for(module, (train, validation, datamodule), trainer, epochs, settings)
        )


def mode_name(job: Job) -> str:
    """A dataset's name in place of rows is what makes a job federated."""
    return "federated" if isinstance(job.train, str) else job.mode


def portable_name(job: Job) -> PortableName | None:
    """The job's arithmetic as records hold it."""
    return None if job.arithmetic == "native" else job.arithmetic


def audit_name(job: Job) -> AuditName | None:
    """The job's kind of audit as records hold it."""
    return None if job.audit == "segments" else job.audit


def later_settings(job: Job) -> list[str]:
    """Those that were given, and that execution version 1 cannot honour."""
    later = "epochs", "global_batch_size", "outer_lr", "patience", "max_update_norm", "quorum"
    names = [name for name in (*later, "epsilon") if getattr(job, name)]
    names += ["a DataLoader"] * any(isinstance(d, DataLoader) for d in (job.train, job.validation))
    kinds = {type(each).__name__ for each in optimizers_of(job)}
    names += sorted(kinds & LATER_OPTIMIZERS.keys()) + ["several optimizers"] * (len(kinds) > 1)
    names += [ADAGRAD_START] * any(each.defaults.get(ADAGRAD_START) for each in optimizers_of(job))
    names += ["audit"] * (job.audit != "segments")
    keeps = is_given(job.optimizer_state) and job.optimizer_state == "keep"
    return names + ["optimizer_state"] * keeps + ["arithmetic"] * (job.arithmetic != "native")
