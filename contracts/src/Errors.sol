// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {Role, Status, Verdict} from "./Types.sol";

// Callers
error NotOwner(address owner);
error NotAuthorized(address node);
error NotClient(address client);
error NotValidator(address validator);
error NotStandby(address caller);
error NotServer(uint8 pipeline);
error NotOnPanel(address caller);
error CannotAnnounce(address caller);

// Nodes
error NotRegistered(address node);
error NotAdmitted(address node);
error WrongRole(address node, Role role);
error RoleInUse(uint256 locked);
error InsufficientStake(address node, uint256 free, uint256 needed);
error NothingToWithdraw();
error ZeroAddress();
error WrongAmount(uint256 received, uint256 amount);
error EtherNotAccepted(address token);
error TooLong(uint256 length, uint256 limit);

// A job's life
error NoSuchJob(uint256 job);
error WrongStatus(Status status);
error TooEarly(uint256 deadline);
error TooLate(uint256 deadline);
error TermOutOfRange(string term, uint256 value, uint256 least, uint256 most);
error BadPanel(address member);
error AlreadyQueried();
error BudgetTooSmall(uint256 budget, uint256 needed);

// Hiring
error PartyToJob(address node);
error NotAllowed(address node);
error AlreadyInJob(address node);
error Barred(address node);
error NotApplicant(address node);
error NotInJob(address node);
error NoSuchPipeline(uint8 pipeline);
error SeatTaken(uint8 pipeline);
error PipelineBusy(uint8 pipeline);
error NoVacancy(uint8 pipeline);
error BondHeld(address node);
error BadLineUp(uint256 trainers, uint256 shares, uint256 most);
error BadShares(uint256 total);
error ListedTwice(address node);
error TrainerLeftOut(uint256 missing);
error TooManySeats(uint256 limit);

// Rounds
error BadPipelines(uint64 pipelines);
error SeatsChanged();
error NoMoreRounds();
error NotStaffed(uint8 pipeline);
error WrongAttempt(uint32 round, uint8 attempt);
error NoSuchSeat(uint8 pipeline, uint8 stage);
error BadSignature(address seat);
error AlreadySealed(address seat);
error NotInRound(address seat);
error NotCommitted(address seat);
error AlreadyChallenged(address seat);
error NotChallenged(address seat);
error ChallengePending(address seat, uint256 deadline);
error WrongSecret();
error WrongVerdictCount(uint256 given, uint256 seats);
error BadRollback(uint32 round, address forger);
error NoQuorum();
error BelowQuorum(uint256 pipelines, uint256 quorum);
error NotLate(uint8 pipeline);
error VerdictsOutOfOrder(address seat);
error VerdictNotAllowed(address seat, Verdict verdict);

// Appeals
error NotAppealable();
error AlreadyAppealed();
error AppealNotOpen(uint32 appeal);
error AlreadyVoted(address voter);
error WrongBallot();
error NotVolunteer(address node);
error StillAdmitted(address node);
error TooFewVolunteers(uint256 eligible, uint256 needed);
error TooManyVolunteers(uint256 limit);
error AppealsOpen(uint32 count);
