// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {BitMaps} from "@openzeppelin/contracts/utils/structs/BitMaps.sol";

import {Registry} from "./Registry.sol";

uint256 constant BPS = 10_000;
uint8 constant SERVER_STAGE = 255;

// Every loop in the contracts is bounded by one of these, or by the length of its own calldata.
uint256 constant MAX_PIPELINES = 64;
uint256 constant MAX_TRAINERS = 32;
uint256 constant MAX_SEATS = 256;
uint256 constant MAX_PANEL = 7;
uint256 constant MAX_ALLOW = 256;

uint256 constant MAX_TIMEOUT = 365 days;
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
    Fraud
}

/// @dev `Dismissed` is never a vote: it ends a client's appeal that finds no majority.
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
    Barred
}

/// @dev Amounts are in wei and timeouts in seconds. The order packs what one call reads together.
struct Terms {
    address validator;
    uint32 rounds;
    uint8 pipelines;
    uint8 maxTrainers;
    bool serversCommit;
    uint16 serverShareBps;
    uint8 maxAttempts;
    uint96 validatorFee;
    uint96 pipelineWage;
    uint32 hireTimeout;
    uint32 judgeTimeout;
    uint96 bond;
    uint96 validatorBond;
    uint32 roundTimeout;
    uint32 challengeTimeout;
    uint96 panelFee;
    uint96 appealBond;
    uint32 appealWindow;
    uint32 hearingTimeout;
    bytes32 spec;
    bytes32 model;
}

/// @dev Fields that end in `In` hold a `Job.serial`, so a new attempt has nothing to clear.
struct Seat {
    uint96 earned;
    Standing standing;
    Role role;
    uint8 pipeline;
    uint8 stage;
    uint16 shareBps;
    uint8 memberIndex;
    uint32 committedIn;
    uint32 challengedIn;
    bool accused; // By a `Fraud` verdict, which an appeal can lift.
    bool convicted; // By the panel, for good.
    bool equivocated; // By its own two signatures, for good.
    bytes32 commitment;
    uint40 answerDeadline;
    bool answered;
}

struct Pipeline {
    address server;
    uint8 size;
    uint8 vacancies;
    uint8 commitments;
    uint32 committedIn;
    mapping(uint256 stage => address) trainers;
}

/// @dev What is kept of a verdict that cost a seat money, and of anything that was appealed.
struct Decision {
    bool seatMayAppeal;
    bool appealed;
    bool fraud;
    uint96 withheld;
}

struct Appeal {
    address subject; // Zero for an aggregate.
    uint40 deadline;
    bool byClient;
    bool open;
    bool againstFraud;
    uint8 voters; // One bit for each member of the panel.
    uint96 withheld;
    uint8[3] votes; // By `Ruling`.
}

struct Job {
    address client;
    Status status;
    uint40 deadline;
    uint32 serial; // Counts every attempt at every round.
    uint8 attempt;
    uint96 reserve;
    uint64 openPipelines;
    uint32 id;
    uint32 roundsDone;
    uint16 seatsInRound;
    uint16 seatsAwaited;
    Registry registry;
    uint96 budget;
    uint32 appealCount;
    uint32 openAppeals;
    bool restricted;
    bool appealable; // There is a panel, and an attempt has closed.
    bool validatorBonded;
    bool validatorConvicted;
    bool feesForfeited;
    bytes32 model;
    bytes32 secretHash;
    Terms terms;
    address[] panel;
    address[] members; // Everyone whose seat's bond is locked.
    mapping(address node => bool) allowed;
    mapping(address node => Seat) seats;
    mapping(uint256 index => Pipeline) pipelines;
    // What the client may appeal: accepted seats, and under the zero address the aggregates. These
    // are the usual case, and a bit costs a quarter of the gas of a new slot.
    mapping(address subject => BitMaps.BitMap attempts) accepted;
    mapping(address subject => mapping(uint256 attempt => Decision)) decisions;
    mapping(uint256 id => Appeal) appeals;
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
}

struct Judgement {
    address seat;
    Verdict verdict;
    uint8 reason;
}

/// @dev One party's line in a settlement.
struct Payout {
    address account;
    uint96 amount;
    uint96 bond;
    bool slashed;
}
