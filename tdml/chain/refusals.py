"""The contracts' custom errors, in words."""

from functools import cache

from eth_abi.exceptions import DecodingError

from tdml.chain import abi
from tdml.chain.connection import RevertError

MESSAGES = {
    "NotOwner": "only the network's owner, {owner}, admits validators",
    "NotJobs": "only the jobs contract, {jobs}, may call this",
    "NotClient": "only the job's client, {client}, may do this",
    "NotValidator": "only the job's validator, {validator}, may do this",
    "NotServer": "only the server of pipeline {pipeline} may do this",
    "NotOnPanel": "{caller} is not on the job's panel",
    "CannotAnnounce": "{caller} is neither the job's validator nor one of its servers",
    "NotRegistered": "{node} is not a registered node. Register it first",
    "NotAdmitted": "{node} is not a registered validator that the network's owner has admitted",
    "WrongRole": "{node} is a {role}, which cannot take this seat",
    "RoleInUse": "a node cannot change its role while jobs hold {locked} wei of its stake",
    "InsufficientStake": "{node} has {free} wei of free stake and needs {needed}. Stake more",
    "NothingToWithdraw": "the balance is empty",
    "ZeroAddress": "ether sent to the zero address would be lost",
    "FailedCall": "the recipient refused the ether. Withdraw to another address",
    "SafeCastOverflowedUintDowncast": "{value} wei does not fit in {bits} bits",
    "TooLong": "{length} bytes were given, and the limit is {limit}",
    "NoSuchJob": "there is no job {job}",
    "WrongStatus": "the job's status is `{status}`",
    "TooEarly": "this must wait until the chain's clock passes {deadline}",
    "TooLate": "the deadline passed at {deadline} by the chain's clock",
    "TermOutOfRange": "{term} is {value}, and must be from {least} to {most}",
    "BadPanel": "{member} is the client, the validator, or on the panel twice",
    "BudgetTooSmall": "the budget is {budget} wei, and the fees and wages come to {needed}",
    "PartyToJob": "{node} is the job's client, validator or panel, and can hold no seat",
    "NotAllowed": "{node} is not among the addresses that the job allows",
    "AlreadyInJob": "{node} has already applied or holds a seat",
    "Barred": "{node} was dismissed or convicted, and cannot return to this job",
    "NotApplicant": "{node} is not an applicant: it may have withdrawn or been hired",
    "NotInJob": "{node} is neither an applicant nor seated",
    "NoSuchPipeline": "the job has no pipeline {pipeline}",
    "SeatTaken": "pipeline {pipeline} already has a server",
    "PipelineBusy": "pipeline {pipeline} is in the open round. Wait until that closes",
    "BadLineUp": "{trainers} trainers and {shares} shares were given; give 1 to {most} of each",
    "BadShares": "the shares add up to {total} basis points, and the most is 10000",
    "ListedTwice": "{node} is in the line-up twice",
    "TrainerLeftOut": "the line-up leaves out {missing} of the sitting trainers",
    "TooManySeats": "the job already holds the bonds of {limit} seats, which is the limit",
    "BadPipelines": "a round needs one or more of the job's pipelines, not the set {pipelines:#b}",
    "NotStaffed": "pipeline {pipeline} has a vacancy",
    "WrongAttempt": "the open attempt is number {attempt} of round {round}",
    "NoSuchSeat": "the round takes no commitment from stage {stage} of pipeline {pipeline}",
    "BadSignature": "{seat} did not sign this commitment for this job, attempt and starting model",
    "AlreadySealed": "the round was sealed before {seat} committed",
    "NotInRound": "{seat} has no seat in the open round",
    "NotCommitted": "{seat} has not committed to the open round",
    "AlreadyChallenged": "{seat} was already challenged in this attempt",
    "NotChallenged": "{seat} has no challenge to answer",
    "ChallengePending": "{seat} may answer its challenge until {deadline} by the chain's clock",
    "WrongSecret": "the secret is not the one whose hash opened the round",
    "WrongVerdictCount": "{given} verdicts were given, and the round has {seats} seats",
    "VerdictsOutOfOrder": "the verdict on {seat} is repeated or out of address order",
    "VerdictNotAllowed": "what {seat} did on chain rules out the verdict `{verdict}`",
    "NotAppealable": "there is no such decision that the caller may appeal",
    "AlreadyAppealed": "this decision was already appealed",
    "WrongAppealBond": "{sent} wei were sent, and the appeal bond is {bond}",
    "AppealNotOpen": "appeal {appeal} is not open",
    "AlreadyVoted": "{voter} has already voted on this appeal",
    "NotAVote": "a vote is `upheld`, `restored` or `overturned`",
    "AppealsOpen": "appeals still open: {count}. Resolve them first",
}


class ContractError(RevertError):
    """`name` is the custom error's, or empty for a revert that the contracts do not define."""

    def __init__(
        self,
        message: str,
        data: bytes = b"",
        name: str = "",
        details: dict[str, object] | None = None,
    ) -> None:
        super().__init__(message, data)
        self.name = name
        self.details = details or {}
        """The error's arguments, such as the `node` that lacks stake."""


def explain(call: str, error: RevertError) -> ContractError:
    try:
        name, fields = _errors()[error.data[:4]]
        details = fields.decode(error.data[4:])
    except (LookupError, DecodingError):
        cause = f"0x{error.data[:68].hex()}" if error.data else str(error)
        return ContractError(f"`{call}` reverted with no known reason: {cause}", error.data)
    reason = MESSAGES[name].format(**details)
    message = f"The contract refused `{call}` ({name}): {reason}."
    return ContractError(message, error.data, name, details)


@cache
def _errors() -> dict[bytes, tuple[str, abi.Fields]]:
    return {
        abi.signature_hash(entry)[:4]: (name, abi.Fields(entry["inputs"]))
        for name, entry in abi.entries("error").items()
        if name in MESSAGES
    }
