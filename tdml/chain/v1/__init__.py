"""Version 1 of the contracts."""

from tdml.chain.abi import Artifacts, Enums
from tdml.chain.deployment import Deployment
from tdml.chain.v1 import calls, errors, events, tally, transitions
from tdml.protocol.state import EndReason, JobStatus
from tdml.protocol.terms import Role, Ruling, Verdict

_ENUMS: Enums = {
    "Role": list(Role),
    "Verdict": list(Verdict),
    "Ruling": list(Ruling),
    "Status": list(JobStatus),
    "EndReason": [*EndReason, None],
}
# Each links to some before it. `Jobs` creates the registry.
_DEPLOY_ORDER = ("Lifecycle", "Hiring", "Rounds", "Judging", "Appeals", "Jobs")

_ARTIFACTS = Artifacts(__name__, _ENUMS)

DEPLOYMENT = Deployment(
    _ARTIFACTS,
    _DEPLOY_ORDER,
    calls.Contracts,
    events,
    errors.MESSAGES,
    transitions.apply,
    tally=tally.ViewTally,
)
