// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import "./Errors.sol";
import "./Events.sol";
import {Lifecycle} from "./Lifecycle.sol";
import {Rules} from "./Rules.sol";
import "./Types.sol";

/// @title Challenges, verdicts, wages and rollbacks in a sealed round
library Judging {
    using Rules for Job;
    using Rules for Party;

    function challenge(Job storage job, address holder, bytes calldata segments) external {
        job.requireValidator();
        job.requireStatus(Status.Judging);
        Rules.requireWithin(segments.length, MAX_BITMAP_BYTES);
        uint40 deadline = _challenge(job, holder);
        job.deadline = deadline + job.terms.judgeTimeout;
        emit Challenged(job.id, job.nextEvent(), holder, segments, deadline, job.deadline);
    }

    function answer(Job storage job, bytes32 digest) external {
        job.requireStatus(Status.Judging);
        Party storage seat = job.parties[msg.sender];
        require(seat.answerDeadline != 0, NotChallenged(msg.sender));
        Rules.requireBefore(seat.answerDeadline);
        seat.answerDeadline = 0;
        emit Answered(job.id, job.nextEvent(), msg.sender, digest);
    }

    /// @dev Those who are audited decide how much there is to replay, so they must not be able to
    /// use the time up. The limit keeps the whole job within about twice its deadlines.
    function extend(Job storage job) external {
        job.requireValidator();
        job.requireStatus(Status.Judging);
        Rules.requireRange("extensions", ++job.extensions, 1, job.terms.rounds + 2);
        job.deadline = uint40(Math.max(job.deadline, Rules.fromNow(job.terms.judgeTimeout)));
        emit DeadlineExtended(job.id, job.nextEvent(), job.deadline);
    }

    function close(Job storage job, Outcome calldata outcome, Judgement[] calldata judgements)
        external
    {
        job.requireValidator();
        job.requireStatus(Status.Judging);
        require(keccak256(abi.encode(outcome.secret)) == job.secretHash, WrongSecret());
        if (!job.appealable) job.appealable = job.hasPanel();
        // A close answers the standby, which must not take over an attempt that it has not seen.
        if (job.queryDeadline != 0) job.queryDeadline = 0;
        _recordAttempt(job, outcome);

        uint96[] memory wages = _judgeAll(job, judgements, outcome.audited);
        Closing memory closing = Closing(wages, _payFees(job, outcome), 0, EndReason.None, 0, 0);
        if (outcome.forgedRound != 0) closing.credit = _rollBack(job, outcome);
        if (outcome.advance) job.models[++job.roundsDone] = outcome.model;
        closing.ending = _ending(job, outcome);
        job.openPipelines = 0;
        job.status = Status.Hiring;
        closing.deadline = job.deadline = Rules.fromNow(job.terms.hireTimeout);
        closing.reserve = job.reserve();
        emit RoundClosed(job.id, job.nextEvent(), outcome, judgements, closing);
        if (closing.ending != EndReason.None) Lifecycle.end(job, closing.ending, "");
    }

    function _challenge(Job storage job, address holder) private returns (uint40 deadline) {
        Party storage seat = job.parties[holder];
        // A server that only delivered has no trace to open, and must not lose its bond over one.
        bool signed = seat.stage != SERVER_STAGE || job.serversCommit;
        bool due = seat.committedIn == job.serial || (job.inRound(seat) && job.awaitsAudit(seat));
        require(signed && due, NotCommitted(holder));
        require(seat.challengedIn != job.serial, AlreadyChallenged(holder));
        seat.challengedIn = job.serial;
        deadline = seat.answerDeadline = Rules.fromNow(job.terms.challengeTimeout);
    }

    function _recordAttempt(Job storage job, Outcome calldata outcome) private {
        bool byStandby = msg.sender == job.terms.standby;
        job.attempts[job.roundsDone + 1][job.attempt] =
            Attempt(job.serial, true, outcome.advance, byStandby, job.spent(), job.bill());
        if (!outcome.audited && !job.auditsPending) {
            job.auditedThrough = job.serial - 1;
            job.auditedBill = job.bill();
        }
    }

    /// @return wages What each seat earned.
    function _judgeAll(Job storage job, Judgement[] calldata judgements, bool audited)
        private
        returns (uint96[] memory wages)
    {
        // Distinct seats of the round, as many as it has: so each has exactly one verdict.
        uint256 count = judgements.length;
        require(count == job.seatsInRound, WrongVerdictCount(count, job.seatsInRound));
        wages = new uint96[](count);
        address previous = address(0);
        for (uint256 i = 0; i < count; ++i) {
            require(judgements[i].seat > previous, VerdictsOutOfOrder(judgements[i].seat));
            previous = judgements[i].seat;
            Party storage seat = job.parties[previous];
            wages[i] = _judge(job, seat, judgements[i]);
            // This also removes a seat that the panel convicted while the round was open.
            if (seat.isGuilty() || (seat.resigning && audited)) job.vacate(seat);
        }
        job.auditsPending = !audited;
    }

    function _judge(Job storage job, Party storage seat, Judgement calldata judgement)
        private
        returns (uint96 paid)
    {
        (address holder, Verdict verdict) = (judgement.seat, judgement.verdict);
        require(job.inRound(seat), NotInRound(holder));
        if (seat.answerDeadline != 0) {
            uint40 deadline = seat.answerDeadline;
            require(Rules.hasPassed(deadline), ChallengePending(holder, deadline));
            (seat.defaulted, seat.answerDeadline) = (true, 0);
        }
        require(_allows(job, seat, verdict), VerdictNotAllowed(holder, verdict));
        Rules.requireRange("usage_bps", judgement.usageBps, 0, BPS);
        bool committed = seat.committedIn == job.serial;
        if (seat.defaulted || (!committed && verdict != Verdict.Fraud)) return 0;

        uint256 sharePpm = committed ? job.sharePpmAt(seat, judgement.usageBps) : 0;
        uint96 wage = seat.wageRoundedDown(sharePpm);
        paid = job.paidPart(verdict, wage);
        seat.earned += paid;
        job.awarded += job.appealable ? wage : paid;
        if (job.appealable && wage != paid) job.withheld += wage - paid;
        if (verdict == Verdict.Fraud) seat.accused = true;
        job.recordVerdict(holder, verdict, sharePpm);
    }

    /// @dev The validator earns its fee whenever there was work to judge.
    function _payFees(Job storage job, Outcome calldata outcome) private returns (bool) {
        if (!outcome.advance && job.seatsAwaited == job.seatsInRound) return false;
        uint96 fee = job.terms.validatorFee;
        job.parties[msg.sender].earned += fee;
        job.awarded += fee;
        if (!job.hasStandby()) return true;
        job.parties[job.terms.standby].earned += job.terms.standbyFee;
        job.awarded += job.terms.standbyFee;
        return true;
    }

    /// @dev Honest seats keep their wages for the rounds that are undone. The forger's bond pays
    /// them as far as it goes, which frees that much of the budget to run those rounds again.
    function _rollBack(Job storage job, Outcome calldata outcome) private returns (uint96 credit) {
        (uint32 round, address forger) = (outcome.forgedRound, outcome.forger);
        require(!outcome.advance && round <= job.roundsDone, BadRollback(round, forger));
        Attempt storage forged = _completion(job, round);
        bool worked = job.findingOf(forger, forged.serial).exists;
        Party storage seat = job.parties[forger];
        require(worked && seat.isGuilty(), BadRollback(round, forger));

        uint256 backing = Math.min(job.spareBond(msg.sender), job.spareBond(job.terms.validator));
        uint256 wasted = Math.saturatingSub(job.spent(), forged.spentBefore);
        credit = uint96(Math.min(wasted, Math.min(job.spareBond(forger), backing)));
        seat.damages += credit;
        job.credit += credit;
        job.roundsDone = round - 1;
    }

    function _ending(Job storage job, Outcome calldata outcome) private returns (EndReason) {
        bool failed = !outcome.advance && outcome.forgedRound == 0;
        job.failures = failed ? job.failures + 1 : 0;
        if (job.roundsDone == job.terms.rounds) return EndReason.Completed;
        if (job.stopping != EndReason.None) {
            // Or a `cancel` just ahead of this close would make the validator pay for the audits.
            if (outcome.audited || job.stopDeferred) return job.stopping;
            job.stopDeferred = true;
        }
        if (job.failures == job.terms.maxAttempts) return EndReason.OutOfAttempts;
        // A rollback goes on for as long as the money lasts. A retry must leave enough for all.
        uint256 needed = job.roundCost() * (failed ? job.terms.rounds - job.roundsDone : 1);
        uint256 left = Math.min(job.unspent(), job.cover(msg.sender));
        return left < needed ? EndReason.OutOfReserve : EndReason.None;
    }

    /// @dev The attempt with which a round last advanced. The round must be done.
    function _completion(Job storage job, uint32 round) private view returns (Attempt storage) {
        uint256 last = 0;
        for (uint256 i = 1; job.attempts[round][i].serial != 0; ++i) {
            if (job.attempts[round][i].advanced) last = i;
        }
        return job.attempts[round][last];
    }

    function _allows(Job storage job, Party storage seat, Verdict verdict)
        private
        view
        returns (bool)
    {
        if (seat.defaulted) return verdict == Verdict.Fraud;
        bool server = seat.stage == SERVER_STAGE;
        if (seat.committedIn != job.serial) {
            bool chargeable = server || job.awaitsAudit(seat);
            return verdict == Verdict.Absent || (chargeable && verdict == Verdict.Fraud);
        }
        bool delivered = server && !job.serversCommit;
        return !delivered || (verdict != Verdict.Absent && verdict != Verdict.Unverified);
    }
}
