"""What a client learns of a job: each round as it closes, and the result."""

import os
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdml.core import TdmlError
from tdml.core.text import printable
from tdml.protocol.state import AttemptState, Seat
from tdml.protocol.summary.modes import JobMode, reason_text
from tdml.protocol.terms import Role

if TYPE_CHECKING:
    from torch import Tensor

    from tdml.judging.report import Report
    from tdml.training.recipe import Recipe
    from tdml_client.following.trained_model import TrainedModel


@dataclass(frozen=True)
class SeatResult:
    address: str
    role: str
    pipeline: int
    stage: int | None
    """None for a server."""
    verdict: str
    """Late work is `pending` until it is judged, and `unjudged` if it never is."""
    reason: str
    wage: int
    score: float | None = None
    """Its pipeline's loss on the round's fold."""
    divergence: float | None = None
    """How unlike its peers' its update is, as a robust z-score."""


@dataclass(frozen=True)
class Round:
    number: int
    attempt: int
    advanced: bool
    """False for an attempt that gave no usable update, and left the model as it was."""
    loss: float | None
    """On the validation set."""
    accuracy: float | None
    digest: str
    """The model's, after the round."""
    seats: tuple[SeatResult, ...]
    """With those that the round lost in its earlier attempts."""
    train_loss: float | None = None
    """The mean over the round's steps, in the pipelines that were aggregated."""
    metrics: dict[str, float] = field(default_factory=dict, hash=False)
    """The job's own, over the whole validation set. One that failed is NaN."""
    step: int | None = None
    """The optimizer steps that are behind the model, after the round."""
    rollback: int | None = None
    """If this attempt found forged work in the model, the first round that it undid."""
    undone: bool = False
    """Whether a rollback has undone it, as far as the chain showed when it was given."""
    redone: bool = False
    """Whether it takes the place of a round of its number that a rollback undid."""

    @property
    def verdicts(self) -> dict[str, str]:
        return {seat.address: seat.verdict for seat in self.seats}


@dataclass(frozen=True)
class Result:
    """Amounts are in wei, or a token's smallest unit. `payouts` and `refund` add up to `budget`."""

    state_dict: "dict[str, Tensor]" = field(repr=False)
    digest: str
    status: str
    """`completed`, or why the job ended early with its last good model."""
    rounds: tuple[Round, ...] = field(repr=False)
    """Those that stand: none that a rollback undid or an appeal discredited."""
    budget: int
    payouts: dict[str, int]
    slashed: dict[str, int]
    refund: int
    unread_rows: int = 0
    """Rows that were due and were not trained on: their pipeline was lost or late, or cheated."""
    round: int = 0
    """The one that the model is from, as the job's `keep` chose it. 0 is the starting model."""
    compensation: dict[str, int] = field(default_factory=dict)
    """What was paid out of bonds and not the budget: wages in your stead, and panels' fees."""
    epsilon: float | None = field(default=None, kw_only=True)
    """With differential privacy, the most that any member's rows spent in this job, at `delta`."""
    delta: float | None = field(default=None, kw_only=True)
    _model: "InitVar[TrainedModel | None]" = None

    def __post_init__(self, _model: "TrainedModel | None") -> None:
        vars(self)["_model"] = _model
        if _model and not self.state_dict:
            del vars(self)["state_dict"]  # `__getattr__` then reads it when it is first used

    @property
    def cost(self) -> int:
        """What the job took of its budget: the sum of `payouts`."""
        return sum(self.payouts.values())

    def save_pretrained(self, folder: str | os.PathLike[str]) -> Path:
        """Write what `from_pretrained` loads, which for a peft model is the adapter alone.

        Any other model gets its state dict, as `model.safetensors`. Yours is left as it is.
        """
        if (model := vars(self)["_model"]) is None:
            raise TdmlError("Only a result that `Run.wait` returned can be saved.")
        model.save(Path(folder), vars(self).get("state_dict"))
        return Path(folder)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"state_dict": self.state_dict}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"compensation": {}} | state)  # which an older pickle lacks

    if not TYPE_CHECKING:  # or a type checker would let any name pass

        def __getattr__(self, name):
            if name != "state_dict":
                raise AttributeError(f"'Result' object has no attribute {name!r}")
            return vars(self).setdefault(name, self._model.state_dict())


@dataclass(frozen=True)
class Evaluation:
    loss: float
    accuracy: float | None
    """Only for a classifier."""
    rows: int


def describe_rollback(attempt: Round) -> str:
    first, last = attempt.rollback, attempt.number - 1
    undone = f"Round {first} is" if first == last else f"Rounds {first} to {last} are"
    return f"{undone} undone and will be trained again, since the model held forged work."


def describe_round(
    attempt: AttemptState,
    report: "Report | None",
    before: Round | None,
    recipe: "Recipe | None" = None,
    late_work: "Sequence[tuple[AttemptState, Report | None]]" = (),
    mode: JobMode = JobMode.LOCAL_STEPS,
) -> Round:
    """`before` is the attempt that came just before. Without a report there are no scores."""
    if (outcome := attempt.outcome) is None:
        raise ValueError("The attempt has not been closed.")
    retried = before.seats if before and before.number == attempt.round else ()
    parts = (attempt, report), *late_work
    own = [_describe_seat(*part, seat, mode) for part in parts for seat in part[0].seats]
    present = {seat.address for seat in own}
    seats = [seat for seat in retried if seat.address not in present]
    seats += sorted(own, key=lambda seat: seat.pipeline)
    accuracy = report.score.accuracy if report and report.score else None
    number = attempt.round, attempt.attempt
    step, rollback = None, outcome.rollback.round if outcome.rollback else None
    if recipe:
        steps = recipe.steps_in(rollback or attempt.round)
        step = recipe.first_step + (steps.stop if outcome.advanced else steps.start)
    return Round(
        *(*number, outcome.advanced, outcome.loss, accuracy, outcome.model, tuple(seats)),
        train_loss=report.train_loss if report else None,
        step=step,
        rollback=rollback,
        undone=attempt.undone and not rollback,
    )


def _describe_seat(
    attempt: AttemptState, report: "Report | None", seat: Seat, mode: JobMode
) -> SeatResult:
    address, stage = seat.address, None if seat.role is Role.SERVER else seat.stage
    place = address, seat.role.value, seat.pipeline, stage
    if attempt.dropped:
        reason = "its late work was never judged"
        return SeatResult(*place, "unjudged", reason, attempt.compensation.get(address, 0))
    if (outcome := attempt.outcome) is None:
        fate = "awaits its verdict" if attempt.sealed else "is due"
        reason = f"the round went on without it, and its work {fate}"
        return SeatResult(*place, "pending", reason, 0)
    finding = report.finding(address) if report else None
    score = report.scores.get(seat.pipeline) if report else None
    details = [finding.audit.detail, finding.suspicion] if finding else []
    if report and report.rollback and report.rollback.forger == address:
        details.append(f"it forged round {report.rollback.forged_round}")
    details += ["began with a fresh optimizer"] * bool(finding and finding.restarted)
    verdict = outcome.verdicts[address]
    details += ["the round went on without it"] * (attempt.late and not verdict.paid)
    return SeatResult(
        *place,
        verdict.value,
        printable("; ".join(filter(None, [reason_text(mode, outcome.reasons[address]), *details]))),
        attempt.wages.get(address, 0),
        score.loss if score else None,
        finding.divergence if finding else None,
    )
