"""Terms on which no node should put up a bond. Anyone can write terms."""

from tdml.protocol.terms import MAX_PANEL, Terms
from tdml.wallet import Address

MAX_WAIT_DAYS = 30
MIN_ANSWER_SECONDS = 10
"""With less time than this to answer or to appeal, a short delay would cost an honest bond."""


def why_too_risky(terms: Terms, trusted_panel: frozenset[Address] = frozenset()) -> str | None:
    """Why a node should stay out of a job, if it should."""
    waits = (
        *(terms.hire_timeout, terms.round_timeout, terms.judge_timeout),
        *(terms.challenge_timeout, terms.appeal_window, terms.hearing_timeout),
    )
    if max(waits) > MAX_WAIT_DAYS * 24 * 3600:
        return f"one of its deadlines is {max(waits):,} s, and the limit is {MAX_WAIT_DAYS} days"
    if terms.challenge_timeout < MIN_ANSWER_SECONDS:
        return f"it gives less than {MIN_ANSWER_SECONDS} s to answer a challenge"
    if not trusted_panel:
        return None
    if 2 * len(trusted_panel & set(terms.panel)) <= len(terms.panel):
        return "its panel has no majority from --trusted-panel"
    dear = terms.appeal_bond > MAX_PANEL * terms.pipeline_wage
    if dear or terms.appeal_window < MIN_ANSWER_SECONDS:
        return "its appeals are too dear, or their window too short, to be of use"
    return None
