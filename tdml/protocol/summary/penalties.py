"""Who loses money from a bond in a job, why, and what the appeals have made of it."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Literal

from msgspec.structs import replace

from tdml.core import Record
from tdml.protocol.accounts import author_of
from tdml.protocol.reasons import Reason
from tdml.protocol.settlement import appeals_of, convicted_on_appeal, successful_appeal
from tdml.protocol.state import AppealState, AttemptState, JobState, Stamp
from tdml.protocol.summary.modes import job_mode, reason_text, words_of
from tdml.protocol.terms import Ruling, Verdict
from tdml.wallet import Address

OnAppeal = Literal["pending", "upheld", "cleared", "convicted"]


class Standing(StrEnum):
    """What has become of a penalty."""

    UNAPPEALED = "unappealed"
    PENDING = "pending"
    UPHELD = "upheld"
    FINAL = "final"
    OVERTURNED = "overturned"
    LAPSED = "lapsed"


class Penalty(Record, frozen=True, kw_only=True):
    address: Address
    role: str
    kind: Literal["conviction", "damages"] = "conviction"
    """A conviction costs the whole bond. Damages are what a bond pays to others without one."""
    cause: str
    round: int | None = None
    attempt: int | None = None
    at: Stamp
    standing: Standing = Standing.FINAL
    appeal: AppealState | None = None
    """The one that decided it, or is to."""
    proven_on_chain: bool = False
    """Whether the contracts saw the fault themselves, so that no panel can undo it."""
    amount: int = 0

    @property
    def stands(self) -> bool:
        return self.standing not in (Standing.OVERTURNED, Standing.LAPSED)


def penalties_of(job: JobState) -> list[Penalty]:
    """One for each address: those that stand first, and each kind from the earliest on."""
    found: dict[Address, Penalty] = {}
    charges = (*_of_seats(job), *_of_validators(job), *_damages(job))
    for charge in charges:
        known = found.get(charge.address)
        if known is None or (charge.stands and not known.stands):
            found[charge.address] = charge
    priced = (replace(each, amount=_amount(job, each)) for each in found.values())
    return sorted(priced, key=lambda each: (not each.stands, each.kind, each.at.block))


def penalty_title(job: JobState, penalty: Penalty) -> str:
    if not penalty.stands:
        return f"conviction {penalty.standing}"
    if penalty.kind == "damages":
        return "paid from its bond"
    if penalty.standing is Standing.PENDING:
        return "appeal pending"
    return "slashed" if job.settled else "to be slashed"


def ruling_text(job: JobState, penalty: Penalty) -> str:
    """A sentence on the penalty's standing."""
    appeal = penalty.appeal
    match penalty.standing:
        case Standing.UNAPPEALED:
            return "It has not appealed."
        case Standing.PENDING:
            return "It has appealed, and loses nothing unless the panel upholds the verdict."
        case Standing.UPHELD:
            return "It appealed, and the panel upheld the verdict."
        case Standing.LAPSED:
            return "It keeps its bond: no majority of the panel confirmed the verdict."
        case Standing.OVERTURNED if appeal and appeal.ruling is Ruling.RESTORED:
            return "It keeps its bond: the validator did not prove its case to the panel."
        case Standing.OVERTURNED:
            return "It keeps its bond: the panel found the validator wrong."
    if appeal:
        return "A panel's ruling is final."
    if penalty.kind == "damages":
        return "This is no conviction."
    if penalty.proven_on_chain:
        return "The contracts saw that themselves, so no appeal can undo it."
    return "It did not appeal." if job.terms.has_panel else "The job has no panel to appeal to."


def on_appeal(job: JobState, work: AttemptState, seat: Address) -> OnAppeal | None:
    """What appeals have made of a seat's verdict. None if it had none."""
    if not (appeals := appeals_of(job, work, seat)):
        return None
    if convicted_on_appeal(job, work, seat):
        return "convicted"
    if (won := successful_appeal(job, work, seat)) and won.appellant == seat:
        return "cleared"
    return "pending" if any(each.ruling is None for each in appeals) else "upheld"


def _amount(job: JobState, penalty: Penalty) -> int:
    if job.settled or penalty.kind == "damages" or not penalty.stands:
        return job.slashed.get(penalty.address, 0)
    return job.terms.validator_bond if penalty.role == "validator" else job.terms.bond


def _of_seats(job: JobState) -> Iterator[Penalty]:
    """In each attempt, what no appeal can undo comes first."""
    accused = job.convicted | {each.subject for each in job.appeals if each.subject}
    for work in (*job.past_work, *job.open_work) if accused else ():
        for seat in work.seats:
            if seat.address in accused:
                yield from _in_attempt(job, work, seat.address, seat.role.value)


def _in_attempt(job: JobState, work: AttemptState, who: Address, role: str) -> Iterator[Penalty]:
    def charge(cause: str, at: Stamp) -> Penalty:
        return Penalty(
            address=who, role=role, cause=cause, round=work.round, attempt=work.attempt, at=at
        )

    mode, outcome, challenge = job_mode(job), work.outcome, work.challenges.get(who)
    if at := work.equivocated_at.get(who):
        yield replace(charge(reason_text(mode, Reason.EQUIVOCATION), at), proven_on_chain=True)
    # In version 1 a missed challenge is a verdict like any other.
    if challenge and challenge.answer is None and job.contracts_version > 1:
        missed = work.dropped and challenge.deadline < work.dropped.timestamp
        if at := outcome.at if outcome else work.dropped if missed else None:
            cause = reason_text(mode, Reason.MISSED_CHALLENGE)
            yield replace(charge(cause, at), proven_on_chain=True)
    if (appeal := convicted_on_appeal(job, work, who)) and appeal.resolved:
        cause = "the validator passed its work, and on the client's appeal a panel found it forged"
        yield replace(charge(cause, appeal.resolved), appeal=appeal)
    if outcome and outcome.verdicts[who] is Verdict.FRAUD:
        appeal = next((e for e in appeals_of(job, work, who) if e.appellant == who), None)
        verdict = charge(reason_text(mode, outcome.reasons[who]), outcome.at)
        yield replace(verdict, appeal=appeal, standing=_standing(job, work, who, appeal))


def _standing(
    job: JobState, work: AttemptState, who: Address, appeal: AppealState | None
) -> Standing:
    if appeal is None:
        return Standing.UNAPPEALED if job.terms.has_panel and not job.settled else Standing.FINAL
    if appeal.ruling is None:
        return Standing.PENDING
    if successful_appeal(job, work, who) is not appeal:
        return Standing.UPHELD
    # Version 1 says `restored` also where no majority voted at all.
    against = sum(vote in (Ruling.RESTORED, Ruling.OVERTURNED) for vote in appeal.votes.values())
    silent = job.contracts_version == 1 and 2 * against <= len(appeal.panel)
    return Standing.LAPSED if silent or appeal.ruling is Ruling.DISMISSED else Standing.OVERTURNED


def _lost_appeals(job: JobState) -> Iterator[tuple[Penalty, bool]]:
    """Each that a validator lost, and whether that convicts it."""
    round = words_of(job).round
    for appeal in sorted(job.appeals, key=lambda each: each.resolved_event):
        by_client, proven = appeal.appellant == job.client, appeal.ruling is Ruling.OVERTURNED
        if not (appeal.resolved and appeal.won) or (by_client and appeal.subject and proven):
            continue
        work = job.attempt(appeal.round, appeal.attempt, appeal.subject)
        verdict = work.outcome.verdicts.get(appeal.appellant) if work and work.outcome else None
        if not appeal.round:
            cause = "did not hand over the model"
        elif by_client and proven:
            cause = f"posted a false result for the {round}"
        elif by_client:
            cause = "did not show a panel the evidence for its decision"
        else:
            deed = "convicted a seat" if verdict is Verdict.FRAUD else "withheld a seat's wage"
            cause = f"{deed} {'wrongly' if proven else 'without proving its case'}"
        accused_falsely = verdict is Verdict.FRAUD and appeal.ruling is not Ruling.DISMISSED
        penalty = Penalty(
            address=author_of(job, work) if work else job.validator,
            role="validator",
            cause=cause,
            round=appeal.round or None,
            attempt=appeal.attempt or None,
            at=appeal.resolved,
            appeal=appeal,
        )
        yield penalty, proven if job.contracts_version == 1 else by_client or accused_falsely


def _of_validators(job: JobState) -> Iterator[Penalty]:
    lost = _lost_appeals(job)
    return (each for each, convicts in lost if convicts and each.address in job.convicted)


def _damages(job: JobState) -> Iterator[Penalty]:
    """Version 2 has a validator's bond make others whole. The first cause names the place."""
    causes = [each for each, _ in _lost_appeals(job)]
    for work in job.past_work:
        if work.dropped and work.compensation:
            causes.append(
                Penalty(
                    address=author_of(job, work),
                    role="validator",
                    cause="left work unjudged, and so owed the seats their wages",
                    round=work.round,
                    attempt=work.attempt,
                    at=work.dropped,
                )
            )
    if job.ended and job.audits_pending:
        cause = "had not finished its audits at the end"
        causes.append(Penalty(address=job.validator, role="validator", cause=cause, at=job.ended))
    for address, amount in job.slashed.items():
        if amount and (own := [each for each in causes if each.address == address]):
            first = min(own, key=lambda each: each.at.block)
            cause = "; ".join(dict.fromkeys(each.cause for each in (first, *own)))
            yield replace(first, kind="damages", cause=cause, appeal=None)
