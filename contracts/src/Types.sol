// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {Registry} from "./Registry.sol";

uint256 constant BPS = 10_000;
uint256 constant PPM = 1_000_000;
uint8 constant SERVER_STAGE = 255;
uint256 constant DRAWN_PANEL = 3;
uint256 constant MAX_DRAWS = 2;
// A job with more seats is settled in a transaction of its own, or its last close would not fit.
uint256 constant MAX_SEATS_SETTLED_AT_ONCE = 64;

// Every loop in the contracts is bounded by one of these, or by the length of its own calldata.
uint256 constant MAX_PIPELINES = 64;
uint256 constant MAX_TRAINERS = 32;
uint256 constant MAX_SEATS = 256;
uint256 constant MAX_PANEL = 7;
uint256 constant MAX_ALLOW = 256;
uint256 constant MAX_VOLUNTEERS = 128;
uint256 constant MAX_POOLS = 8;

uint256 constant MAX_TIMEOUT = 365 days;
// Volunteers do not see a job's terms before they are drawn, so these two protect them.
uint256 constant MAX_DRAWN_TIMEOUT = 30 days;
uint256 constant MAX_PANEL_BOND_RATIO = 1000;
// For so long a seat that has resigned or was dismissed can be kept waiting for its audits.
uint40 constant MAX_HOLD = 60 days;
// So many closes can come in a row, sooner than `roundInterval` apart.
uint256 constant MAX_EARLY_CLOSES = 4;
uint256 constant MAX_LISTING_BYTES = 4096;
uint256 constant MAX_NOTICE_BYTES = 2048;
uint256 constant MAX_PLAN_BYTES = 1024;
uint256 constant MAX_TEXT_BYTES = 512;
uint256 constant MAX_BITMAP_BYTES = 4096;

enum Role {
    Trainer,
    Server,
    Validator
}

enum Verdict {
    Accepted,
    Outranked,
    Unverified,
    Absent,
    Fraud,
    Late
}

/// @dev `Restored` says that the validator did not show the evidence, `Overturned` that the
/// evidence contradicts it, and `Dismissed` that the panel cannot tell.
enum Ruling {
    Upheld,
    Restored,
    Overturned,
    Dismissed
}

enum Status {
    Posted,
    Hiring,
    Training,
    Judging,
    Ended,
    Settled
}

enum EndReason {
    Completed,
    Declined,
    Abandoned,
    Cancelled,
    Expired,
    OutOfAttempts,
    OutOfReserve,
    Overturned,
    None
}

enum Standing {
    Outside,
    Applied,
    Seated,
    Barred,
    Released
}

/// @dev Amounts are in the currency's smallest unit, and timeouts in seconds. The order packs what
/// one call reads together.
struct Terms {
    uint96 validatorFee;
    uint32 rounds;
    uint8 pipelines;
    uint8 maxTrainers;
    bool serversCommit;
    uint16 serverShareBps;
    uint16 lateShareBps;
    uint16 meteredBps; // The part of a wage that depends on usage.
    uint8 maxAttempts;
    uint8 quorum; // The pipelines with which an attempt can go on without the others; or zero.
    uint32 roundTimeout;
    uint96 pipelineWage;
    uint96 validatorBond;
    uint32 hireTimeout;
    uint32 judgeTimeout;
    address standby;
    uint96 standbyFee;
    address validator;
    uint96 bond;
    uint96 panelFee;
    uint96 appealBond;
    uint32 appealWindow;
    uint32 hearingTimeout;
    uint32 challengeTimeout;
    uint32 roundInterval; // In a metered job, the least mean time between closes; or zero.
    bytes32 panelPool; // Where each appeal's panel is drawn from; zero for a named panel or none.
    bytes32 spec;
    bytes32 model;
}

struct Posting {
    Terms terms;
    uint96 budget;
    address[] panel;
    address[] allow; // Who may be hired; empty for anyone.
    bytes notice; // Kept in the event alone.
}

/// @dev A seat, the validator or the standby. Fields that end in `In` hold a `Job.serial`, so a
/// new attempt has nothing to clear. A commitment writes only the first slot, and a wage
/// only the second.
struct Party {
    bytes20 commitment; // Enough of its hash to tell a repeat from a second one.
    uint32 committedIn;
    Standing standing;
    Role role;
    uint8 pipeline;
    uint8 stage;
    bool accused; // By a `Fraud` verdict, which an appeal can lift.
    bool convicted; // On the client's appeal, for good.
    bool defaulted; // By two signatures, a missed challenge or a ruling on a validator, for good.
    bool resigning;
    uint96 earned;
    uint96 ask; // Its wage for a whole share.
    uint16 shareBps;
    uint40 answerDeadline; // Zero unless a challenge is unanswered.
    uint8 memberIndex;
    uint96 bond;
    uint96 appealBond; // Locked at the hire, and kept for the appeal of a conviction.
    uint40 leftAt;
    uint128 damages; // What its bond pays in the client's stead.
    uint40 resignedAt;
    uint32 challengedIn;
    uint32 openAppeals;
}

struct Pipeline {
    address server;
    uint8 size;
    uint8 vacancies;
    bool late; // Its `lateWork` is open, and it takes part in no other attempt.
    mapping(uint256 stage => address) trainers;
    LateWork lateWork;
}

/// @dev One pipeline's part in an attempt that went on without it. It is committed to, sealed and
/// closed as an attempt is, and its verdicts count as that attempt's.
struct LateWork {
    uint32 serial;
    uint32 round;
    uint8 attempt;
    bool isSealed;
    uint8 seatsAwaited;
    uint16 shareBps;
    uint40 commitDeadline; // After it anyone can seal it.
    uint40 deadline; // For its close. Its attempt's close leaves it a `judgeTimeout` at least.
    bytes32 model;
    bytes32 secretHash;
}

/// @dev What is kept of an attempt that is over. `serial` is zero for any other.
struct Attempt {
    uint32 serial;
    bool closed;
    bool advanced;
    bool byStandby;
    uint96 spentBefore;
    uint96 billBefore;
}

/// @dev What is kept of a seat's verdict in one attempt.
struct Finding {
    bool exists; // There is one, and it can be disputed.
    Verdict verdict;
    uint96 wage; // What the work was worth.
    uint96 paid;
}

/// @dev What is appealed.
struct Decision {
    uint32 round; // Zero for the delivery of the model.
    uint8 attempt;
    address subject; // The seat whose verdict is disputed; zero for anything else.
}

struct Ballot {
    bytes32 hash;
    bool opened;
    Ruling ruling;
}

struct Appeal {
    Decision decision;
    bool byClient;
    bool open;
    uint40 ballotDeadline;
    uint64 drawBlock; // Nonzero while the panel is still to be drawn.
    uint8 draws;
    uint8 ballotsCast;
    uint8 ballotsOpened;
    address[] panel;
    Ballot[MAX_PANEL] ballots;
}

struct Remedy {
    Ruling ruling;
    address loser; // Whose bond pays the panel; zero if the appeal bond does.
    uint96 wageRestored;
    uint96 wageVoided;
    bool validatorConvicted; // By this ruling. The validator is then the loser.
    bool subjectGuilty; // This and the next give the state after the ruling.
    bool subjectBarred;
}

struct Job {
    address validator; // The standby, once it has taken over.
    Status status;
    uint40 deadline;
    uint32 serial; // Counts every attempt at every round.
    uint8 attempt; // It goes on counting when a round is done again.
    uint8 failures; // In a row.
    uint32 id;
    uint32 eventCount;
    uint64 openPipelines;
    uint32 roundsDone;
    uint16 seatsInRound;
    uint16 seatsAwaited;
    uint32 staffings;
    EndReason stopping; // Why the job will end at the next close.
    bool auditsPending;
    bool appealable; // There is a panel, and an attempt has closed.
    bool serversCommit; // As in the terms, which a commitment then need not load.
    uint96 awarded; // Wages and fees, with those that an appeal could restore.
    uint96 credit; // What convicts' bonds have added to the budget.
    uint32 auditedThrough;
    uint32 extensions;
    uint96 budget;
    uint96 withheld; // The part of `awarded` that only an appeal pays, and then from a bond.
    uint32 appealCount;
    uint32 openAppeals;
    address client;
    uint40 queryDeadline; // Zero unless the standby awaits a sign of life.
    uint32 nextQueryIn;
    bool stopDeferred; // By one attempt, in which to finish the audits.
    bool restricted;
    uint8 latePipelines;
    address liable; // The validator whose bond pays all beyond `billLimit`.
    uint96 billLimit;
    Registry registry;
    uint96 auditedBill;
    bytes32 secretHash;
    uint40 pacedUntil; // When its closes would be over, had each taken a `roundInterval`.
    uint40 postedAt;
    uint48 postedBlock; // On some rollups, a block of the parent chain.
    Terms terms;
    address[] panel;
    address[] members; // Everyone who has a seat, or worked in one.
    mapping(uint256 roundsDone => bytes32) models;
    mapping(address node => bool) allowed;
    mapping(address node => Party) parties;
    mapping(uint256 index => Pipeline) pipelines;
    mapping(uint256 round => mapping(uint256 attempt => Attempt)) attempts;
    // Eight attempts share a slot, which costs a third of the gas. See `Rules.findingOf`.
    mapping(address seat => mapping(uint256 eighth => uint32[8])) verdicts;
    mapping(bytes32 decision => bool) appealed;
    mapping(uint256 id => Appeal) appeals;
}

/// @dev Enough of a job to find its events, and to tell whether a reader has them all.
struct Outline {
    uint32 id; // Zero if there is no such job.
    Status status;
    address validator;
    address firstValidator;
    uint40 deadline;
    uint32 attempts;
    uint32 eventCount;
    uint40 postedAt;
    uint48 postedBlock;
}

struct Volunteer {
    bool bonded;
    uint8 position; // In `Network.volunteers`, from 1; zero if it is not listed.
    uint64 sinceBlock;
    uint32 hearings;
    bytes32[] pools;
}

/// @dev What all the jobs of a deployment share.
struct Network {
    Registry registry;
    uint96 panelBond;
    uint32 minTimeout;
    uint32 eventCount;
    address[] volunteers;
    mapping(address node => Volunteer) volunteer;
}

struct Hire {
    uint8 pipeline;
    address server;
}

struct LineUp {
    uint8 pipeline;
    address[] trainers;
    uint16[] sharesBps;
    bytes plan;
}

struct Opening {
    uint32 round;
    uint8 attempt;
    uint64 pipelines;
    bytes32 secretHash;
    uint40 commitDeadline;
    uint40 deadline;
}

struct Latecomer {
    uint8 pipeline;
    bytes32 secretHash; // The attempt's own secret is out before late work is committed to.
}

/// @dev The signature also covers the job, round, attempt and starting model.
struct SignedCommitment {
    uint8 pipeline;
    uint8 stage;
    bytes32 update;
    bytes32 trace;
    bytes32 r;
    bytes32 s;
    uint8 v;
}

struct Outcome {
    bytes32 secret;
    bytes32 model;
    bytes32 report;
    bool advance;
    uint64 lossBits; // An IEEE 754 double; NaN for none.
    bool audited; // Every audit that was drawn so far, in any attempt, has finished.
    uint32 forgedRound; // The first round to undo; zero for none.
    address forger;
}

struct Judgement {
    address seat;
    Verdict verdict;
    uint8 reason;
    uint16 usageBps;
}

/// @dev What a close leads to.
struct Closing {
    uint96[] wages;
    bool feesEarned;
    uint96 credit;
    EndReason ending;
    uint40 deadline;
    uint96 reserve;
}

/// @dev One party's line in a settlement.
struct Payout {
    address account;
    uint96 amount; // From the budget.
    uint96 compensation; // From bonds.
    uint96 slashed;
    bool guilty;
}

/// @dev A change to one account, by a contract that holds its bond or pays it.
struct Transfer {
    address account;
    uint128 released;
    uint128 seized;
    uint128 paid;
}
