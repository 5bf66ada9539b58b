"""The contracts' rule on verdicts, which tests hold both the contracts and the judge to."""

from tdml.protocol.state import AttemptState, Seat
from tdml.protocol.terms import Role, Verdict


def allowed_verdicts(attempt: AttemptState, seat: Seat, now: int) -> frozenset[Verdict]:
    """What the contracts let the validator say of `seat`: nothing while it may still answer."""
    challenge = attempt.challenges.get(seat.address)
    if challenge is not None and challenge.answer is None:
        return frozenset([Verdict.FRAUD] if now > challenge.deadline else [])
    if seat.address in attempt.equivocated:
        return frozenset([Verdict.FRAUD])
    in_time = {Verdict.ACCEPTED, Verdict.OUTRANKED}
    known = frozenset(Verdict) - (in_time if attempt.late else {Verdict.LATE})
    if seat.address in attempt.delivered:
        return known - {Verdict.UNVERIFIED, Verdict.ABSENT}
    if seat.address in attempt.commitments:
        return known
    if seat.role is Role.SERVER:
        return frozenset([Verdict.ABSENT, Verdict.FRAUD])
    return frozenset([Verdict.ABSENT])
