"""What the chain knows about nodes and jobs, as frozen records.

Amounts are in wei, or in a token's smallest unit. Times are in Unix seconds by the chain's clock,
and a deadline has passed once the clock is beyond it.
Rounds, attempts, jobs and appeals count from 1; pipelines and stages from 0.
The dicts in these records are never changed in place.
"""

from tdml.protocol.state.appeals import AppealState
from tdml.protocol.state.attempts import AttemptState, Challenge, Outcome, Rollback
from tdml.protocol.state.jobs import Announcement, Dismissal, EndReason, JobState, JobStatus
from tdml.protocol.state.nodes import NodeState
from tdml.protocol.state.pipelines import PipelineState, Seat
from tdml.protocol.state.stamp import Stamp

__all__ = [
    "Announcement",
    "AppealState",
    "AttemptState",
    "Challenge",
    "Dismissal",
    "EndReason",
    "JobState",
    "JobStatus",
    "NodeState",
    "Outcome",
    "PipelineState",
    "Rollback",
    "Seat",
    "Stamp",
]
