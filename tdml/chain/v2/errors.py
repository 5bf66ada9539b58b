"""The contracts' custom errors, in words."""

from tdml.chain.v1 import errors

_GONE = ("NotJobs", "WrongAppealBond", "NotAVote")

MESSAGES = {name: text for name, text in errors.MESSAGES.items() if name not in _GONE} | {
    "NotOwner": "only the network's owner, {owner}, admits and revokes validators",
    "InsufficientStake": "{node} has {free} wei of free stake and needs {needed} wei. Stake more",
    "BudgetTooSmall": "the budget is {budget} wei, and the fees and wages come to {needed} wei",
    "NotAuthorized": "{node} has not let this jobs contract lock its stake. Register it again",
    "NotStandby": "{caller} is not a standby that could take the job over",
    "NotOnPanel": "{caller} is not on the appeal's panel",
    "WrongAmount": "{received} arrived where {amount} was due. A token must take no fee",
    "EtherNotAccepted": "this deployment pays in the token at {token}, and takes no ether",
    "SafeERC20FailedOperation": "the token at {token} refused the transfer",
    "ReentrancyGuardReentrantCall": "the registry was called again during a transfer",
    "AlreadyQueried": "the validator was already queried in this attempt",
    "BadPanel": "{member} has two parts in the job: client, validator, standby or panel",
    "AlreadyInJob": "{node} has already applied, accepted or taken a seat",
    "Barred": "{node} resigned, or was dismissed or convicted, and cannot return to this job",
    "NoVacancy": "pipeline {pipeline} has no vacancy, so its line-up cannot change",
    "BondHeld": "{node} has not left the job, has no bond in it, is convicted or awaits an audit",
    "SeatsChanged": "a seat was filled since the validator last looked",
    "NoMoreRounds": "the job has had its last round, and only waits for late work",
    "NoQuorum": "the job has no quorum, so each round waits for all its pipelines",
    "BelowQuorum": "that leaves {pipelines} pipelines in the round, and its quorum is {quorum}",
    "NotLate": "pipeline {pipeline} has no late work that is open",
    "BadRollback": "the attempt advances, or {forger} is no convict that worked in round {round}",
    "WrongBallot": "that is not the vote and the salt that were committed",
    "NotVolunteer": "{node} has not volunteered for panels",
    "StillAdmitted": "{node} is still an admitted validator, so only it can take itself off",
    "TooFewVolunteers": "a panel needs {needed} volunteers, and the job's pool has {eligible}",
    "TooManyVolunteers": "the deployment already has {limit} volunteers, which is the limit",
}
