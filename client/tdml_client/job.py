"""What to train, on what, how, and for how much."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from tdml.aggregation.rules import RULES
from tdml.compression import codec
from tdml.core import JobError, TdmlError
from tdml.core.defaults import DefaultFloat, DefaultInt, DefaultStr, is_given
from tdml.core.units import parse_wei
from tdml.modes import MODES, mode_named
from tdml.protocol import terms
from tdml.protocol.metadata import Replay
from tdml.training.recipe import Schedule
from tdml.wallet import parse_address
from tdml_client.differences import warn_of_autocast
from tdml_client.rows import Data


@dataclass(frozen=True, eq=False)
class Job:
    """A training job. docs/sdk.md describes each setting.

    Settings are checked here; the model and the data are read and checked by `Client.submit`,
    before any money moves. Either raises `JobError`.
    """

    model: nn.Module = field(repr=False)
    _: KW_ONLY
    train: Data = field(repr=False)
    loss: Callable[..., Tensor] | None = field(repr=False)
    validation: Data = field(default=None, repr=False)
    optimizer: torch.optim.Optimizer | None = field(default=None, repr=False)
    name: str | None = None

    epochs: int | None = None
    global_batch_size: int | None = None
    batch_size: int = DefaultInt(64)
    rounds: int = DefaultInt(10)
    steps_per_round: int | None = None
    micro_batches: int = 1
    lr_schedule: Schedule | LRScheduler | None = None
    warmup_steps: int = 0
    clip_norm: float | None = None
    seed: int = 0
    optimizer_state: str = DefaultStr("keep")

    pipelines: int | None = None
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

    audit_rate: float = 0.1
    replay: Replay = "exact"
    validator: str | None = None
    panel: Sequence[str] | None = None
    allow: Sequence[str] | None = None

    budget: int | str = "1 ether"
    bond: int | str | None = None
    round_timeout: float = 600
    hire_timeout: float | None = None
    appeal_window: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise JobError(f"model is a {type(self.model).__name__}. Give a torch.nn.Module.")
        if self.loss is not None and not callable(self.loss):
            raise JobError("loss must be callable, or None if the model's output carries its own.")
        if not isinstance(self.optimizer, torch.optim.Optimizer | None):
            raise JobError(
                "optimizer must be an instance, such as torch.optim.SGD(model.parameters())."
            )
        self._check_numbers()
        if self.global_batch_size and is_given(self.batch_size):
            raise JobError(
                "Give batch_size, the rows in one pipeline's step, or global_batch_size, those in "
                "a step of all pipelines together, and not both."
            )
        self._check_choices()
        self._check_mode()
        try:
            self._check_money_and_addresses()
        except TdmlError as error:
            raise JobError(str(error)) from None
        warn_of_autocast()

    def _check_numbers(self) -> None:
        most, forever = 2**31 - 1, terms.MAX_TIMEOUT_SECONDS
        self._check(Integral, 1, most, "batch_size", "rounds", "micro_batches")
        self._check(Integral, 1, most, "steps_per_round", "top_k", optional=True)
        self._check(Integral, 1, most, "epochs", "global_batch_size", optional=True)
        self._check(Real, 1e-6, 100, "outer_lr", optional=True)
        self._check(Integral, 1, terms.MAX_PIPELINES, "servers", optional=True)
        self._check(Integral, 1, terms.MAX_PIPELINES, "replicas")
        self._check(Integral, 0, terms.MAX_PIPELINES, "backup_workers", optional=True)
        if not isinstance(self.consistency, str):
            self._check(Integral, 0, most, "consistency")
        self._check(Integral, 0, most, "warmup_steps")
        self._check(Integral, -(2**63), 2**63 - 1, "seed")
        self._check(Integral, 1, terms.MAX_PIPELINES, "pipelines", optional=True)
        if self.stages != "auto":
            self._check(Integral, 1, terms.MAX_TRAINERS, "stages")
        self._check(Real, 0, 1, "audit_rate")
        self._check(Real, 0, 0.999, "outer_momentum")
        self._check(Real, 1e-12, 1e30, "clip_norm", optional=True)
        self._check(Real, 1, forever, "round_timeout")
        self._check(Real, 1, forever, "hire_timeout", "appeal_window", optional=True)
        if self.top_k and self.pipelines and self.top_k > self.pipelines:
            raise JobError(
                f"top_k is {self.top_k}, and there are only {self.pipelines} pipelines. "
                "Lower top_k or raise pipelines."
            )
        seats = (self.pipelines or 1) * (1 + (1 if self.stages == "auto" else self.stages))
        if seats > terms.MAX_SEATS:
            raise JobError(
                f"The job needs {seats} seats, and a job can have {terms.MAX_SEATS}. "
                "Lower pipelines or stages."
            )
        if self.micro_batches > (rows := self.global_batch_size or self.batch_size):
            raise JobError(
                f"A batch of {rows} rows cannot make {self.micro_batches} "
                "micro-batches. Lower micro_batches or raise batch_size."
            )

    def _check(
        self, kind: type, low: float, high: float, *names: str, optional: bool = False
    ) -> None:
        for name in names:
            if not is_given(value := getattr(self, name)) and (optional or value is not None):
                continue
            number = isinstance(value, kind) and not isinstance(value, bool)
            if not number or math.isnan(value) or not low <= value <= high:
                wanted = "a whole number" if kind is Integral else "a number"
                raise JobError(f"{name} is {value!r}. Give {wanted} from {low:,} to {high:,}.")
            object.__setattr__(self, name, int(value) if kind is Integral else float(value))

    def _check_choices(self) -> None:
        choices = {"aggregator": RULES, "replay": get_args(Replay)}
        choices["optimizer_state"] = ("keep", "reset")
        choices["mode"] = tuple(name for name in MODES if "mode" in mode_named(name).settings)
        if isinstance(self.consistency, str):
            choices["consistency"] = ("sync", "async")
        if isinstance(self.lr_schedule, LRScheduler):
            if self.lr_schedule.optimizer is not self.optimizer or self.warmup_steps:
                raise JobError(
                    "A scheduler must be built on the job's optimizer, and do its own warm-up."
                )
        elif self.lr_schedule is not None:
            choices["lr_schedule"] = get_args(Schedule)
        for name, known in choices.items():
            if getattr(self, name) not in known:
                raise JobError(
                    f"{name} is {getattr(self, name)!r}. Choose from: {', '.join(known)}."
                )
        codec(self.compression)
        if self.name is not None and not (isinstance(self.name, str) and len(self.name) <= 100):
            raise JobError("name must be text of at most 100 characters. It is public.")

    def _check_mode(self) -> None:
        """A setting that the mode would ignore is refused, so that nobody relies on it."""
        mode = mode_named(mode_name(self))
        for other in MODES:
            for name in sorted(mode_named(other).settings - mode.settings):
                if getattr(self, name) != getattr(Job, name):
                    way_out = f', or set mode="{other}"' * ("mode" in mode.settings)
                    raise JobError(f"{name} has no meaning in {mode.label}. Leave it out{way_out}.")
        mode.check_settings(self)

    def _check_money_and_addresses(self) -> None:
        parse_wei(self.budget)
        if self.bond is not None:
            parse_wei(self.bond)
        if self.validator is not None:
            parse_address(self.validator)
        for name, most in (("panel", terms.MAX_PANEL), ("allow", terms.MAX_ALLOW)):
            addresses = getattr(self, name)
            if isinstance(addresses, str) or len(addresses or ()) > most:
                raise JobError(f"{name} must be a list of at most {most} addresses.")
            for address in addresses or ():
                parse_address(address)
        if self.allow is not None and not self.allow:
            raise JobError(
                "allow is empty, so nobody could be hired. Leave it out to allow anyone."
            )


def mode_name(job: Job) -> str:
    """A dataset's name in place of rows is what makes a job federated."""
    return "federated" if isinstance(job.train, str) else job.mode


def later_settings(job: Job) -> list[str]:
    """Those that were given, and that execution version 1 cannot honour."""
    names = [name for name in ("epochs", "global_batch_size", "outer_lr") if getattr(job, name)]
    keeps = is_given(job.optimizer_state) and job.optimizer_state == "keep"
    return names + ["optimizer_state"] * keeps
