// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "./Types.sol";

// These events carry all that is needed to rebuild the contracts' state without a call. `number`
// counts from 1 without a gap, in each of three series, so that a missing log shows.

// The registry's series.
event Registered(address indexed node, uint64 number, Role role, bytes listing);
event Authorized(address indexed node, uint64 number, address jobs, bool allowed);
event Admitted(address indexed node, uint64 number);
event Revoked(address indexed node, uint64 number);
event FundsChanged(
    address indexed node, uint64 number, uint256 stake, uint256 locked, uint256 balance
);
event Withdrawn(address indexed node, uint64 number, address to, uint256 amount);
event Burnt(uint64 number, uint256 amount);

// The jobs contract's series.
event JobPosted(
    uint256 indexed job, uint32 number, address client, uint40 deadline, Posting posting
);
/// @dev Without pools, the node has left.
event Volunteered(address indexed node, uint32 number, bytes32[] pools);

// Each job's own series.
event Bonded(uint256 indexed job, uint32 number, address validator);
event JobAccepted(uint256 indexed job, uint32 number, uint40 deadline);
/// @dev With no deadline, the validator has answered.
event ValidatorQueried(uint256 indexed job, uint32 number, uint40 deadline);
event TakenOver(uint256 indexed job, uint32 number, uint40 deadline);
event JobStopping(uint256 indexed job, uint32 number, EndReason reason, string note);
/// @dev It has had its last round, and ends with the last of its late work.
event JobFinishing(
    uint256 indexed job, uint32 number, EndReason reason, string note, uint40 deadline
);
/// @dev The amounts come from the validator's bond.
event AttemptDropped(uint256 indexed job, uint32 number, address[] seats, uint96[] amounts);
event LateWorkDropped(
    uint256 indexed job, uint32 number, address[] seats, uint96[] amounts, uint96 reserve
);
event JobEnded(
    uint256 indexed job,
    uint32 number,
    EndReason reason,
    string note,
    uint40 deadline,
    uint96 reserve
);
event JobSettled(uint256 indexed job, uint32 number, Payout[] payouts, uint256 refund);

event Applied(uint256 indexed job, uint32 number, address node, Role role, uint96 ask);
event ApplicationWithdrawn(uint256 indexed job, uint32 number, address node);
event ServersHired(uint256 indexed job, uint32 number, Hire[] hires);
event TrainersRequested(uint256 indexed job, uint32 number, uint8 pipeline);
event Staffed(uint256 indexed job, uint32 number, LineUp lineUp);
event Dismissed(uint256 indexed job, uint32 number, address[] nodes, string reason);
event Resigned(uint256 indexed job, uint32 number, address seat, bool atClose);
event BondReleased(uint256 indexed job, uint32 number, address seat);
event Announced(uint256 indexed job, uint32 number, address author, string text);

event RoundOpened(uint256 indexed job, uint32 number, Opening opening);
event Committed(uint256 indexed job, uint32 number, address indexed seat, SignedCommitment signed);
event Equivocated(uint256 indexed job, uint32 number, address seat, SignedCommitment signed);
event Delivered(uint256 indexed job, uint32 number, address server);
event RoundSealed(uint256 indexed job, uint32 number, uint40 deadline);
event Challenged(
    uint256 indexed job,
    uint32 number,
    address seat,
    bytes segments,
    uint40 answerDeadline,
    uint40 deadline
);
event Answered(uint256 indexed job, uint32 number, address seat, bytes32 digest);
event DeadlineExtended(uint256 indexed job, uint32 number, uint40 deadline);
event RoundClosed(
    uint256 indexed job, uint32 number, Outcome outcome, Judgement[] judgements, Closing closing
);
event QuorumReached(uint256 indexed job, uint32 number, Latecomer[] latecomers, uint96 reserve);
event LateWorkSealed(uint256 indexed job, uint32 number, uint8 pipeline);
event LateWorkClosed(
    uint256 indexed job,
    uint32 number,
    bytes32 secret,
    bytes32 report,
    Judgement[] judgements,
    uint96[] wages,
    uint96 reserve
);

event AppealFiled(
    uint256 indexed job,
    uint32 number,
    uint32 appeal,
    address appellant,
    Decision decision,
    bytes evidence
);
/// @dev With no deadline, the last panel was silent and another is to be drawn.
event PanelConvened(
    uint256 indexed job,
    uint32 number,
    uint32 appeal,
    address[] panel,
    uint40 ballotDeadline,
    uint40 deadline
);
event VoteCommitted(uint256 indexed job, uint32 number, uint32 appeal, address voter, bytes32 hash);
event Voted(uint256 indexed job, uint32 number, uint32 appeal, address voter, Ruling ruling);
event AppealResolved(uint256 indexed job, uint32 number, uint32 appeal, Remedy remedy);
/// @dev Each member gets the fee from the payer's bond or, with no payer, from the appeal bond.
event PanelPaid(uint256 indexed job, uint32 number, address payer, address[] members, uint96 fee);
