"""An appeal in plain words, since `upheld` alone reads as if the appellant had won."""

from tdml.protocol.state import AppealState, JobState
from tdml.protocol.terms import Ruling

_FINDINGS = {
    Ruling.UPHELD: "the panel found the validator right",
    Ruling.OVERTURNED: "the panel found the validator wrong",
    Ruling.RESTORED: "the validator did not show the evidence",
    Ruling.DISMISSED: "the panel could not tell",
}
_DEMAND_FINDINGS = _FINDINGS | {
    Ruling.UPHELD: "the panel was given it",
    Ruling.RESTORED: "the panel was not given it either",
}


def describe_appeal(job: JobState, appeal: AppealState) -> str:
    """Who appealed what, and who won."""
    who = "The client" if appeal.appellant == job.client else f"The seat {appeal.appellant}"
    if not appeal.round:
        what = "demanded the model"
    elif appeal.subject is None:
        what = f"appealed the aggregate of round {appeal.round}"
    elif appeal.subject == appeal.appellant:
        what = f"appealed its verdict in round {appeal.round}"
    else:
        what = f"appealed the verdict on {appeal.subject} in round {appeal.round}"
    if appeal.ruling is None:
        return f"{who} {what}, and the appeal is still open."
    if not appeal.round:
        return f"{who} {what}, and {_DEMAND_FINDINGS[appeal.ruling]} ({appeal.ruling})."
    result = "won" if appeal.won else "lost"
    return f"{who} {what}, and {result}: {_FINDINGS[appeal.ruling]} ({appeal.ruling})."


def describe_appeal_cost(job: JobState, appeal: AppealState) -> str:
    """Whose bond paid for it. In version 1 the budget pays the panel, so this can be empty."""
    bond = f"The appeal bond of {job.currency.format(appeal.bond)}"
    if job.contracts_version == 1 or appeal.ruling is None:
        return f"{bond} was burnt." if appeal.ruling is Ruling.UPHELD else ""
    if appeal.won:
        return "The panel's fees fell on the loser's bond."
    rest = "burnt" if appeal.ruling is Ruling.UPHELD else "returned"
    return f"{bond} paid the panel, and any rest of it was {rest}."
