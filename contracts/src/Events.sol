// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {
    EndReason,
    Hire,
    Judgement,
    LineUp,
    Outcome,
    Payout,
    Role,
    Ruling,
    SignedCommitment,
    Terms
} from "./Types.sol";

// These events carry all that is needed to rebuild the contracts' state without a call.

event Registered(address indexed node, Role role, bytes listing);
event Admitted(address indexed node);
event FundsChanged(address indexed node, uint256 stake, uint256 locked, uint256 balance);
event Withdrawn(address indexed node, address to, uint256 amount);
event Burnt(uint256 amount);

event JobPosted(
    uint256 indexed job,
    address client,
    uint256 budget,
    uint40 deadline,
    Terms terms,
    address[] panel,
    address[] allow,
    bytes notice
);
event JobAccepted(uint256 indexed job, uint40 deadline);
/// @dev The wage of a seat that committed to a round which was never closed.
event WagePaid(uint256 indexed job, address seat, uint96 wage);
event JobEnded(uint256 indexed job, EndReason reason, string note, uint40 deadline, uint96 reserve);
event JobSettled(uint256 indexed job, Payout[] payouts, uint256 refund);

event Applied(uint256 indexed job, address node, Role role);
event ApplicationWithdrawn(uint256 indexed job, address node);
event ServersHired(uint256 indexed job, Hire[] hires);
event TrainersRequested(uint256 indexed job, uint8 pipeline);
event Staffed(uint256 indexed job, LineUp lineUp);
event Dismissed(uint256 indexed job, address[] nodes, string reason);
event Announced(uint256 indexed job, address author, string text);

event RoundOpened(
    uint256 indexed job,
    uint32 round,
    uint8 attempt,
    uint64 pipelines,
    bytes32 secretHash,
    uint40 commitDeadline,
    uint40 deadline
);
event Committed(uint256 indexed job, address seat, SignedCommitment signed);
event Equivocated(uint256 indexed job, address seat, SignedCommitment signed);
event Delivered(uint256 indexed job, address server);
event RoundSealed(uint256 indexed job, uint40 deadline);
event Challenged(
    uint256 indexed job, address seat, bytes segments, uint40 answerDeadline, uint40 deadline
);
event Answered(uint256 indexed job, address seat, bytes32 digest);
event RoundClosed(
    uint256 indexed job,
    Outcome outcome,
    Judgement[] judgements,
    uint96[] wages,
    EndReason ending,
    uint40 deadline,
    uint96 reserve
);

event AppealFiled(
    uint256 indexed job,
    uint32 appeal,
    address appellant,
    uint32 round,
    uint8 attempt,
    address subject,
    uint40 deadline
);
event Voted(uint256 indexed job, uint32 appeal, address voter, Ruling ruling, uint96 fee);
/// @dev The flags give the state after the ruling, whether or not the ruling changed it.
event AppealResolved(
    uint256 indexed job,
    uint32 appeal,
    Ruling ruling,
    uint96 wageRestored,
    bool subjectGuilty,
    bool subjectBarred,
    bool validatorConvicted,
    bool feesForfeited
);
