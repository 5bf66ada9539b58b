"""Refusing a job's settings, each by name, if they make no sense alone or together."""

import math
import re
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, cast, get_args

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from tdml.aggregation.rules import RULES
from tdml.arithmetic import NAMES
from tdml.compression import codec
from tdml.core import JobError, TdmlError, warn
from tdml.core.defaults import is_given
from tdml.core.units import ETHER, Currency, currency_named_in
from tdml.core.versions import AuditName
from tdml.modes import MODES, mode_named
from tdml.privacy.plan import MAX_EPSILON, MAX_GRAD_NORM, MIN_GRAD_NORM
from tdml.protocol import terms
from tdml.protocol.metadata import Replay
from tdml.training.recipe import Schedule
from tdml.wallet import parse_address
from tdml_client.steps import TrainingStep

if TYPE_CHECKING:
    from tdml_client.job import Job

MAX_BATCH_ROWS, MAX_MICRO_BATCHES = 2**24, 2**16
_MAX_STEPS_A_SECOND = 20_000
"""Python alone takes longer over a step than this allows."""
_LOWEST_AUDIT_RATE, _LOWEST_PRICED_AUDIT_RATE = 1e-12, 1e-5
_LEAST_EPSILON, _LEAST_DELTA, _MOST_DELTA = 0.25, 1e-12, 0.1
"""With less, a member's noised row count would leave nothing of the budget for training."""
_MOST, _DAY = 2**31 - 1, 24 * 3600


def optimizers_of(job: "Job") -> list[torch.optim.Optimizer]:
    return _listed(job.optimizer)


def schedulers_of(job: "Job") -> list[LRScheduler]:
    return [each for each in _listed(job.lr_schedule) if isinstance(each, LRScheduler)]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def check_settings(job: "Job", mode: str) -> None:
    """Numbers become plain ints and floats on the way."""
    _check_objects(job)
    _check_numbers(job)
    _check_sizes(job)
    _check_batches(job)
    _check_choices(job)
    _check_privacy(job, mode)
    _check_mode(job, mode)
    _check_quorum(job)
    _check_money(job)
    _check_addresses(job)


def _check_objects(job: "Job") -> None:
    if not isinstance(job.model, nn.Module):
        raise JobError(f"model is a {type(job.model).__name__}. Give a torch.nn.Module.")
    if job.loss is not None and not callable(job.loss):
        raise JobError("loss must be callable, or None if the model's output carries its own.")
    if isinstance(job.loss, type):
        raise JobError(f"loss is the class {job.loss.__name__}. Give an instance: add ().")
    if not all(isinstance(each, torch.optim.Optimizer) for each in optimizers_of(job)):
        raise JobError(
            "optimizer must be an instance, such as torch.optim.SGD(model.parameters()), or a "
            "list of them."
        )
    metrics: Any = {} if job.metrics is None else job.metrics
    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str) and callable(metric) for name, metric in metrics.items()
    ):
        raise JobError('metrics must map names to functions f(output, target), as in {"f1": f1}.')
    try:
        fits = job.name is None or (len(job.name.encode().decode()) <= 100)
    except (AttributeError, UnicodeError):
        fits = False
    if not fits:
        raise JobError("name must be Unicode text of at most 100 characters. It is public.")


def check_training_step(job: "Job") -> None:
    """A LightningModule's own way to a loss is taken only if that is asked for."""
    if not hasattr(job.model, "training_step") or isinstance(job.loss, TrainingStep):
        return
    text = (
        "The model has a training_step, and Job(...) calls only forward. To use training_step "
        "and configure_optimizers, call Job.from_lightning(module, train=loader, epochs=...)."
    )
    owner = next(each for each in type(job.model).__mro__ if "forward" in vars(each))
    if owner is nn.Module or owner.__name__ == "LightningModule":  # it has no forward of its own
        raise JobError(text)
    warn(text)


def check_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    if (
        not isinstance(value, kind)
        or isinstance(value, bool)
        or not low <= cast(Any, value) <= high
    ):
        wanted = "a whole number" if kind is Integral else "a number"
        raise JobError(f"{name} is {_shown(value)}. Give {wanted} from {low:,} to {high:,}.")


def _check_numbers(job: "Job") -> None:
    def check(kind: type, low: float, high: float, *names: str, optional: bool = False) -> None:
        for name in names:
            if not is_given(value := getattr(job, name)) and (optional or value is not None):
                continue
            check_number(name, value, kind, low, high)
            object.__setattr__(job, name, int(value) if kind is Integral else float(value))

    forever = terms.MAX_TIMEOUT_SECONDS
    check(Integral, 1, MAX_BATCH_ROWS, "batch_size")
    check(Integral, 1, MAX_BATCH_ROWS, "global_batch_size", optional=True)
    check(Integral, 1, MAX_MICRO_BATCHES, "micro_batches")
    check(Integral, 1, terms.MAX_ROUNDS, "rounds")
    check(Integral, 1, _MOST, "steps_per_round", "epochs", "patience", optional=True)
    check(Real, 1e-6, 100, "outer_lr", optional=True)
    check(Integral, 1, terms.MAX_PIPELINES, "pipelines", "servers", "top_k", optional=True)
    check(Integral, 1, terms.MAX_PIPELINES, "quorum", optional=True)
    check(Integral, 1, terms.MAX_PIPELINES, "replicas")
    check(Integral, 0, terms.MAX_PIPELINES, "backup_workers", optional=True)
    if not isinstance(job.consistency, str):
        check(Integral, 0, _MOST, "consistency")
    check(Integral, 0, _MOST, "warmup_steps")
    check(Integral, -(2**63), 2**63 - 1, "seed")
    if not isinstance(job.stages, str) or job.stages != "auto":
        check(Integral, 1, terms.MAX_TRAINERS, "stages")
    check(Real, 0, 1, "audit_rate")
    check(Real, 0, 0.999, "outer_momentum")
    check(Real, 1e-12, 1e30, "clip_norm", "max_update_norm", optional=True)
    check(Real, _LEAST_EPSILON, MAX_EPSILON, "epsilon", optional=True)
    check(Real, _LEAST_DELTA, _MOST_DELTA, "delta", optional=True)
    check(Real, MIN_GRAD_NORM, MAX_GRAD_NORM, "max_grad_norm")
    check(Real, 1, forever, "round_timeout", "hire_timeout", "appeal_window", optional=True)


def _check_sizes(job: "Job") -> None:
    if job.top_k and job.pipelines and job.top_k > job.pipelines:
        raise JobError(
            f"top_k is {job.top_k}, and there are only {job.pipelines} pipelines. "
            "Lower top_k or raise pipelines."
        )
    seats = (job.pipelines or 1) * (1 + (1 if job.stages == "auto" else job.stages))
    if seats > terms.MAX_SEATS:
        raise JobError(
            f"The job needs {seats} seats, and a job can have {terms.MAX_SEATS}. "
            "Lower pipelines or stages."
        )
    if not job.epochs:
        check_round_length(job, job.steps_per_round or 1)


def check_round_length(job: "Job", steps: int) -> None:
    seconds = job.round_timeout if job.round_timeout and is_given(job.round_timeout) else _DAY
    if steps > seconds * _MAX_STEPS_A_SECOND:
        raise JobError(
            f"No machine takes {steps:,} steps in a round_timeout of {seconds:,g} s. "
            "Lower steps_per_round or epochs, or raise round_timeout."
        )


def _check_batches(job: "Job") -> None:
    if job.global_batch_size and is_given(job.batch_size):
        raise JobError(
            "Give batch_size, the rows in one pipeline's step, or global_batch_size, those in "
            "a step of all pipelines together, and not both."
        )
    if isinstance(job.train, DataLoader):
        alone = (job.pipelines or 1) == 1
        for name, agrees in (("global_batch_size", True), ("batch_size", alone)):
            if is_given(rows := getattr(job, name)) and not (
                agrees and rows == job.train.batch_size
            ):
                raise JobError(
                    f"{name} is {rows}, and train is a DataLoader, which makes the batches itself. "
                    f"Leave {name} out."
                )
    elif job.micro_batches > (rows := job.global_batch_size or job.batch_size):
        raise JobError(
            f"A batch of {rows} rows cannot make {job.micro_batches} "
            "micro-batches. Lower micro_batches or raise batch_size."
        )


def _check_choices(job: "Job") -> None:
    choices: dict[str, Collection[str]] = {"aggregator": RULES, "replay": get_args(Replay)}
    choices |= {"optimizer_state": ("keep", "reset"), "lr_interval": ("step", "epoch")}
    choices |= {"arithmetic": NAMES, "audit": ("segments", *get_args(AuditName))}
    choices["mode"] = tuple(name for name in MODES if "mode" in mode_named(name).settings)
    if isinstance(job.consistency, str):
        choices["consistency"] = ("sync", "async")
    if schedulers := schedulers_of(job):
        driven = {each.optimizer for each in schedulers}.intersection(optimizers_of(job))
        if len(driven) < len(_listed(job.lr_schedule)) or job.warmup_steps:
            raise JobError(
                "A scheduler must be built on the job's optimizer, and do its own warm-up. In "
                "lr_schedule, give at most one for each optimizer, and leave warmup_steps out."
            )
    elif job.lr_schedule is not None:
        choices["lr_schedule"] = get_args(Schedule)
    for name, known in choices.items():
        if not isinstance(value := getattr(job, name), str) or value not in known:
            raise JobError(f"{name} is {_shown(value)}. Choose from: {', '.join(known)}.")
    if job.arithmetic != "native" and job.replay != "exact":
        raise JobError(
            f'With arithmetic="{job.arithmetic}" any machine replays a job to the bit, so there is '
            "nothing to screen. Leave replay out."
        )
    if job.audit == "rounds" and job.replay != "exact":
        raise JobError(
            'audit="rounds" needs exact replay: over a whole round, honest work on other hardware '
            'drifts as far as a forgery does. Leave audit out, or in place of replay="screen" '
            'give arithmetic="portable".'
        )
    if job.lr_interval == "epoch" and not (schedulers and job.epochs):
        raise JobError('lr_interval="epoch" needs epochs, and a scheduler in lr_schedule.')
    for name in ("compression", "coding"):
        if not isinstance(value := getattr(job, name), str | None):
            raise JobError(f"{name} is {_shown(value)}. Give a name as text, or None.")
    codec(job.compression)
    by_metric = (
        isinstance(job.keep, str) and re.fullmatch(r"(max|min):.+", job.keep) and job.metrics
    )
    if not by_metric and not (isinstance(job.keep, str) and job.keep in ("last", "best")):
        raise JobError(
            f'keep is {_shown(job.keep)}. Give "last", "best" for the lowest validation loss, or '
            '"max:NAME" or "min:NAME" for one of the job\'s metrics.'
        )


def _check_privacy(job: "Job", mode: str) -> None:
    given = [name for name in ("epsilon", "delta", "max_grad_norm") if is_given(getattr(job, name))]
    if not given:
        return
    if given == ["max_grad_norm"]:
        raise JobError(
            "max_grad_norm clips each row's gradient for differential privacy, and needs epsilon "
            "and delta. To clip a whole batch's, as clip_grad_norm_ does, give clip_norm."
        )
    if "epsilon" not in mode_named(mode).settings:
        raise JobError(
            f"{given[0]} protects the rows of a federated job's members. This job uploads its own "
            f"rows, and hired nodes see them. Give a dataset's name as train, or leave {given[0]} "
            "out."
        )
    if job.epsilon is None or job.delta is None:
        raise JobError(
            "Give epsilon and delta together, such as epsilon=3, delta=1e-5. Keep delta well below "
            "one over a member's row count."
        )
    if job.clip_norm is not None:
        raise JobError(
            "clip_norm clips a whole batch's gradient, which with epsilon is mostly noise. Give "
            "clip_norm=None, and set max_grad_norm, which clips each row's."
        )


def _check_mode(job: "Job", name_of_mode: str) -> None:
    """A setting that the mode would ignore is refused, so that nobody relies on it."""
    mode = mode_named(name_of_mode)
    for other in MODES:
        for name in sorted(mode_named(other).settings - mode.settings):
            if getattr(job, name) != getattr(type(job), name):
                way_out = f', or set mode="{other}"' * ("mode" in mode.settings)
                raise JobError(f"{name} has no meaning in {mode.label}. Leave it out{way_out}.")
    mode.check_settings(job)


def _check_quorum(job: "Job") -> None:
    if job.quorum and job.quorum > (job.pipelines or 0):
        has = f"there are only {job.pipelines}" if job.pipelines else "pipelines is left out"
        raise JobError(
            f"quorum is {job.quorum} pipelines, and {has}. Set pipelines to {job.quorum + 1} or "
            "more, or leave quorum out."
        )


def parse_amount(name: str, amount: int | str, currency: Currency | None = None) -> int:
    """Until the network is known, the currency is the one that the amount names."""
    try:
        huge = isinstance(amount, int) and abs(amount) > terms.MAX_WEI
        currency = currency or (ETHER if huge else currency_named_in(amount))
        units = terms.MAX_WEI + 1 if huge else currency.parse(amount)
    except TdmlError as error:
        raise JobError(f"{name}: {error}") from None
    if units > terms.MAX_WEI or (name == "budget" and not units):
        whole = 10**currency.decimals
        most = currency.format(terms.MAX_WEI // whole * whole)
        raise JobError(f"{name} is {_shown(amount)}. Give more than 0, and at most {most}.")
    return units


def _check_money(job: "Job") -> None:
    parse_amount("budget", job.budget)
    if job.bond is not None:
        parse_amount("bond", job.bond)
    lowest = _LOWEST_PRICED_AUDIT_RATE if job.bond is None else _LOWEST_AUDIT_RATE
    if 0 < job.audit_rate < lowest:
        raise JobError(
            f"audit_rate is {job.audit_rate:g}, and no node could put up the bond that makes "
            f"cheating a loss at that rate. Give {lowest:g} or more, or 0 for no audits."
        )


def _check_addresses(job: "Job") -> None:
    limits = {"panel": terms.MAX_PANEL, "allow": terms.MAX_ALLOW, "validator": 1, "standby": 1}
    for name, most in limits.items():
        if (given := getattr(job, name)) is None or (name == "standby" and isinstance(given, bool)):
            continue
        hint = " Give True to have one chosen, or a validator's address." * (name == "standby")
        addresses = [given] if most == 1 else given
        if (
            isinstance(addresses, str)
            or not isinstance(addresses, Collection)
            or len(addresses) > most
        ):
            raise JobError(f"{name} must be a list of at most {most} addresses.")
        for address in addresses:
            if not isinstance(address, str):
                raise JobError(f"{name} has {_shown(address)}, and an address is text.{hint}")
            try:
                parse_address(address)
            except TdmlError as error:
                raise JobError(f"{name}: {error}{hint}") from None
    if job.allow is not None and not job.allow:
        raise JobError("allow is empty, so nobody could be hired. Leave it out to allow anyone.")


def _shown(value: object) -> str:
    if isinstance(value, int) and abs(value) >= 10**40:  # Python refuses to print the longest
        return f"a number of about {round(value.bit_length() * math.log10(2))} digits"
    return repr(value)[:80]
