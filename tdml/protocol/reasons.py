"""Why a seat got its verdict. The number goes on the chain, so a number is never reused."""

from enum import IntEnum

from tdml.protocol.terms import Verdict


class Reason(IntEnum):
    AGGREGATED = 1
    CLEARED = 2
    NOT_SELECTED = 3
    PIPELINE_SPOILT = 4
    NON_FINITE = 5
    NO_EXACT_REPLAY = 6
    NO_COMMITMENT = 7
    NOT_DELIVERED = 8
    REPLAY_MISMATCH = 9
    MALFORMED_TRACE = 10
    FORGED_INPUT = 11
    FALSE_MESSAGE = 12
    EQUIVOCATION = 13
    MISSED_CHALLENGE = 14
    FORGED_STATE = 15
    NOT_OPENED = 16
    ROLLED_BACK = 17
    FORGED_ROUND = 18
    JOB_FAILED = 19
    REPLAYS_PENDING = 20
    AUDIT_UNFINISHED = 21
    LATE = 22
    SERVED = 23
    WRONG_ANSWER = 24

    @property
    def verdict(self) -> Verdict:
        return _MEANINGS[self][0]

    @property
    def text(self) -> str:
        return _MEANINGS[self][1]


_MEANINGS = {
    Reason.AGGREGATED: (Verdict.ACCEPTED, "in the aggregate"),
    Reason.CLEARED: (Verdict.ACCEPTED, "suspected, cleared by replay, and in the aggregate"),
    Reason.NOT_SELECTED: (Verdict.OUTRANKED, "sound, but outside the top k"),
    Reason.PIPELINE_SPOILT: (Verdict.OUTRANKED, "sound, but another seat spoilt its pipeline"),
    Reason.NON_FINITE: (Verdict.OUTRANKED, "trained faithfully to a result that is not finite"),
    Reason.NO_EXACT_REPLAY: (Verdict.UNVERIFIED, "suspect, and no exact replay is possible"),
    Reason.NO_COMMITMENT: (Verdict.ABSENT, "no commitment by the deadline"),
    Reason.NOT_DELIVERED: (Verdict.ABSENT, "committed, but did not hand in its update"),
    Reason.REPLAY_MISMATCH: (Verdict.FRAUD, "exact replay contradicts its trace"),
    Reason.MALFORMED_TRACE: (Verdict.FRAUD, "signed a trace that no honest run gives"),
    Reason.FORGED_INPUT: (Verdict.FRAUD, "its trace lists an input that nobody sent"),
    Reason.FALSE_MESSAGE: (Verdict.FRAUD, "sent a neighbour what its own trace denies"),
    Reason.EQUIVOCATION: (Verdict.FRAUD, "signed two commitments for one attempt"),
    Reason.MISSED_CHALLENGE: (Verdict.FRAUD, "did not answer a challenge in time"),
    Reason.FORGED_STATE: (Verdict.FRAUD, "its optimizer state comes from a forged round"),
    Reason.NOT_OPENED: (Verdict.ABSENT, "did not open what its audit asked for"),
    Reason.ROLLED_BACK: (Verdict.OUTRANKED, "sound, but the model went back to an earlier round"),
    Reason.JOB_FAILED: (Verdict.OUTRANKED, "sound, but the job fails as it is scored"),
    Reason.FORGED_ROUND: (Verdict.FRAUD, "exact replay contradicts its trace of an earlier round"),
    Reason.REPLAYS_PENDING: (Verdict.OUTRANKED, "sound, but the time for other replays ran out"),
    Reason.AUDIT_UNFINISHED: (Verdict.UNVERIFIED, "its audit did not finish in time"),
    Reason.LATE: (Verdict.LATE, "sound, but it came after the quorum"),
    Reason.SERVED: (Verdict.ACCEPTED, "served in the window"),
    Reason.WRONG_ANSWER: (Verdict.FRAUD, "exact replay contradicts an answer that it signed"),
}


def explain(code: int) -> str:
    """The words for a number from the chain, where a validator may have put any number."""
    return Reason(code).text if code in _MEANINGS else "no reason given"
