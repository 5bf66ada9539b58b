"""Whether the listings show that a validator could not replay a node's native work.

The probe has the last word. This spares a node the gas of applying, only to be dismissed.
"""

from tdml.core import Digest
from tdml.protocol.metadata import Listing, Notice, pool_of

IMPOSSIBLE = "Exact replay is impossible"


def why_not_replayable(
    own: Listing, judge: Listing, notice: Notice, pool: Digest | None, *, seated: bool
) -> str | None:
    """For a seat, or else for a standby, which must replay all that the validator can."""
    if notice.portable or not notice.promises_replay:
        return None
    version = notice.execution_version
    # Of a validator's card and its CPU, a drawn panel shares only one.
    theirs = [p for p in judge.profiles if pool_of(version, p) == pool] or judge.profiles
    threads, ranks = own.hardware.threads, own.ranks
    lacked = [each for each in theirs if each not in own.profiles]
    if own.profiles and lacked and (len(lacked) == len(theirs) or not seated):
        cause = f"it runs {own.profiles[0]}, and the validator {lacked[0]}"
    elif seated and threads > (judge.most_threads or threads):
        cause = f"it runs {threads} threads, and the validator at most {judge.most_threads}"
    elif seated and ranks > (judge.most_ranks or ranks):
        cause = f"it has {ranks} ranks, and the validator runs at most {judge.most_ranks}"
    else:
        return None
    return refusal(cause, portable=own.portable and judge.portable)


def refusal(cause: str, *, portable: bool) -> str:
    """With the way out. `portable` is whether both machines run portable arithmetic."""
    ways = 'arithmetic="portable" or replay="screen"' if portable else 'replay="screen"'
    return f"{IMPOSSIBLE}: {cause}. Only {ways} can hire it"
