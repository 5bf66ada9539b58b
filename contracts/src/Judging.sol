// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {BitMaps} from "@openzeppelin/contracts/utils/structs/BitMaps.sol";

import "./Errors.sol";
import "./Events.sol";
import {Lifecycle} from "./Lifecycle.sol";
import {Rules} from "./Rules.sol";
import "./Types.sol";

/// @title Challenges, verdicts and wages in a sealed round
library Judging {
    using BitMaps for BitMaps.BitMap;
    using Rules for Job;
    using Rules for Seat;

    function challenge(Job storage job, address holder, bytes calldata segments) external {
        job.requireValidator();
        job.requireStatus(Status.Judging);
        Rules.requireWithin(segments.length, MAX_BITMAP_BYTES);
        Seat storage seat = job.seats[holder];
        // A server that only delivered has no trace to open, and must not lose its bond over one.
        bool signed = seat.stage != SERVER_STAGE || job.terms.serversCommit;
        require(signed && seat.committedIn == job.serial, NotCommitted(holder));
        require(seat.challengedIn != job.serial, AlreadyChallenged(holder));

        seat.challengedIn = job.serial;
        seat.answerDeadline = Rules.fromNow(job.terms.challengeTimeout);
        seat.answered = false;
        job.deadline = seat.answerDeadline + job.terms.judgeTimeout;
        emit Challenged(job.id, holder, segments, seat.answerDeadline, job.deadline);
    }

    function answer(Job storage job, bytes32 digest) external {
        job.requireStatus(Status.Judging);
        Seat storage seat = job.seats[msg.sender];
        require(seat.challengedIn == job.serial && !seat.answered, NotChallenged(msg.sender));
        require(!Rules.hasPassed(seat.answerDeadline), TooLate(seat.answerDeadline));
        seat.answered = true;
        emit Answered(job.id, msg.sender, digest);
    }

    function close(Job storage job, Outcome calldata outcome, Judgement[] calldata judgements)
        external
    {
        job.requireValidator();
        job.requireStatus(Status.Judging);
        require(keccak256(abi.encode(outcome.secret)) == job.secretHash, WrongSecret());
        job.appealable = job.panel.length != 0;

        (uint96[] memory wages, uint256 cost) = _judgeAll(job, judgements);
        EndReason ending = outcome.advance ? _advance(job, outcome.model, cost) : _retry(job, cost);
        job.openPipelines = 0;
        job.status = Status.Hiring;
        job.deadline = Rules.fromNow(job.terms.hireTimeout);
        emit RoundClosed(job.id, outcome, judgements, wages, ending, job.deadline, job.reserve);
        if (ending == EndReason.None) return;
        // With no retry to come, a failed attempt is paid for by the round's own allotment.
        Lifecycle.end(job, ending, "", outcome.advance ? 0 : cost);
    }

    /// @return wages What each seat earned.
    /// @return cost Those wages, and the ones that an appeal could restore.
    function _judgeAll(Job storage job, Judgement[] calldata judgements)
        private
        returns (uint96[] memory wages, uint256 cost)
    {
        // Distinct seats of the round, as many as it has: so each has exactly one verdict.
        uint256 count = judgements.length;
        require(count == job.seatsInRound, WrongVerdictCount(count, job.seatsInRound));
        wages = new uint96[](count);
        address previous = address(0);
        for (uint256 i = 0; i < count; ++i) {
            address holder = judgements[i].seat;
            require(holder > previous, VerdictsOutOfOrder(holder));
            previous = holder;
            (uint96 paid, uint96 withheld) = _judge(job, holder, judgements[i].verdict);
            wages[i] = paid;
            cost += paid + withheld;
        }
    }

    function _judge(Job storage job, address holder, Verdict verdict)
        private
        returns (uint96 paid, uint96 withheld)
    {
        Seat storage seat = job.seats[holder];
        require(job.inRound(seat), NotInRound(holder));
        bool committed = seat.committedIn == job.serial;
        require(_allows(job, holder, committed, verdict), VerdictNotAllowed(holder, verdict));

        uint96 wage = committed ? job.wageRoundedDown(seat) : 0;
        if (verdict <= Verdict.Outranked) {
            paid = wage;
            seat.earned += wage;
            if (verdict == Verdict.Accepted) _letClientAppeal(job, holder);
        } else if (job.appealable && !seat.equivocated && (committed || verdict == Verdict.Fraud)) {
            withheld = wage;
            job.decisions[holder][_attemptKey(job)] = Decision({
                seatMayAppeal: true,
                appealed: false,
                fraud: verdict == Verdict.Fraud,
                withheld: wage
            });
        }
        if (verdict == Verdict.Fraud) seat.accused = true;
        // This also removes a seat that the panel convicted while the round was open.
        if (seat.isGuilty()) job.vacate(seat);
    }

    /// @dev What the round's own allotment did not pay for joins the reserve.
    function _advance(Job storage job, bytes32 model, uint256 cost) private returns (EndReason) {
        _letClientAppeal(job, address(0));
        job.model = model;
        job.attempt = 0;
        job.reserve += uint96(job.roundCost() - job.terms.validatorFee - cost);
        return ++job.roundsDone == job.terms.rounds ? EndReason.Completed : EndReason.None;
    }

    function _retry(Job storage job, uint256 cost) private returns (EndReason) {
        bool attemptsLeft = job.attempt < job.terms.maxAttempts;
        if (attemptsLeft && cost <= job.reserve) {
            job.reserve -= uint96(cost);
            return EndReason.None;
        }
        return attemptsLeft ? EndReason.OutOfReserve : EndReason.OutOfAttempts;
    }

    function _letClientAppeal(Job storage job, address subject) private {
        if (job.appealable) job.accepted[subject].set(_attemptKey(job));
    }

    function _attemptKey(Job storage job) private view returns (uint256) {
        return Rules.attemptKey(job.roundsDone + 1, job.attempt);
    }

    function _allows(Job storage job, address holder, bool committed, Verdict verdict)
        private
        view
        returns (bool)
    {
        Seat storage seat = job.seats[holder];
        if (seat.challengedIn == job.serial && !seat.answered) {
            uint40 deadline = seat.answerDeadline;
            require(Rules.hasPassed(deadline), ChallengePending(holder, deadline));
            return verdict == Verdict.Fraud;
        }
        if (seat.equivocated) return verdict == Verdict.Fraud;
        bool server = seat.stage == SERVER_STAGE;
        if (!committed) return verdict == Verdict.Absent || (server && verdict == Verdict.Fraud);
        bool delivered = server && !job.terms.serversCommit;
        return !delivered || (verdict != Verdict.Absent && verdict != Verdict.Unverified);
    }
}
