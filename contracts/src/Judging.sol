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
        Rules.requireWithin(segments.length, MAX_BITMAP_BYTES);
        Party storage seat = job.parties[holder];
        uint40 closeBy;
        if (job.isLate(seat)) {
            LateWork storage late = _sealedLateWork(job, seat.pipeline);
            _challenge(job, holder, late.serial);
            closeBy = late.deadline;
        } else {
            job.requireStatus(Status.Judging);
            _challenge(job, holder, job.serial);
            closeBy = job.deadline = seat.answerDeadline + job.terms.judgeTimeout;
        }
        emit Challenged(job.id, job.nextEvent(), holder, segments, seat.answerDeadline, closeBy);
    }

    function answer(Job storage job, bytes32 digest) external {
        Party storage seat = job.parties[msg.sender];
        if (!job.isLate(seat)) job.requireStatus(Status.Judging);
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
        if (job.terms.meteredBps != 0) _keepPace(job, outcome);
        if (!job.appealable) job.appealable = job.hasPanel();
        // A close answers the standby, which must not take over an attempt that it has not seen.
        if (job.queryDeadline != 0) job.queryDeadline = 0;
        _recordAttempt(job, outcome);

        uint96[] memory wages = _judgeAll(job, judgements, outcome.audited);
        if (job.latePipelines != 0) _fixLateTerms(job, judgements);
        Closing memory closing = Closing(wages, _payFees(job, outcome), 0, EndReason.None, 0, 0);
        if (outcome.forgedRound != 0) closing.credit = _rollBack(job, outcome);
        if (outcome.advance) job.models[++job.roundsDone] = outcome.model;
        closing.ending = _ending(job, outcome);
        job.openPipelines = 0;
        job.status = Status.Hiring;
        closing.deadline = job.deadline = Rules.fromNow(job.terms.hireTimeout);
        closing.reserve = job.reserve();
        emit RoundClosed(job.id, job.nextEvent(), outcome, judgements, closing);
        if (closing.ending != EndReason.None) Lifecycle.finish(job, closing.ending, "");
    }

    /// @dev Its attempt must have closed, which fixes the share and whose verdicts these are.
    function closeLate(
        Job storage job,
        uint8 index,
        bytes32 secret,
        bytes32 report,
        Judgement[] calldata judgements
    ) external {
        job.requireValidator();
        LateWork storage late = _sealedLateWork(job, index);
        require(job.attempts[late.round][late.attempt].closed, WrongStatus(job.status));
        require(keccak256(abi.encode(secret)) == late.secretHash, WrongSecret());
        uint96[] memory wages = _judgeLate(job, index, judgements);
        job.endLateWork(index);
        uint96 reserve = job.reserve();
        emit LateWorkClosed(job.id, job.nextEvent(), secret, report, judgements, wages, reserve);
        if (job.isFinishing() && job.latePipelines == 0) Lifecycle.end(job, job.stopping, "");
    }

    function _challenge(Job storage job, address holder, uint32 serial) private {
        Party storage seat = job.parties[holder];
        // A server that only delivered has no trace to open, and must not lose its bond over one.
        bool signed = seat.stage != SERVER_STAGE || job.serversCommit;
        bool due = seat.committedIn == serial || (job.inRound(seat) && job.awaitsAudit(seat));
        require(signed && due, NotCommitted(holder));
        require(seat.challengedIn != serial, AlreadyChallenged(holder));
        seat.challengedIn = serial;
        seat.answerDeadline = Rules.fromNow(job.terms.challengeTimeout);
    }

    /// @dev Usage cannot be appealed, so a validator with seats of its own could otherwise close
    /// every round at once, and take the budget before the client can cancel.
    function _keepPace(Job storage job, Outcome calldata outcome) private {
        uint40 interval = job.terms.roundInterval;
        bool isLast = job.stopping != EndReason.None && outcome.audited;
        if (interval == 0 || isLast) return;
        uint256 allowance = (MAX_EARLY_CLOSES - 1) * interval;
        Rules.requirePassed(uint40(Math.saturatingSub(job.pacedUntil, allowance)));
        job.pacedUntil = uint40(Math.max(job.pacedUntil, Rules.fromNow(0))) + interval;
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
        _requireOneEach(judgements, job.seatsInRound);
        wages = new uint96[](judgements.length);
        uint32 serial = job.serial;
        for (uint256 i = 0; i < wages.length; ++i) {
            Judgement calldata judgement = judgements[i];
            (address holder, Verdict verdict) = (judgement.seat, judgement.verdict);
            Party storage seat = job.parties[holder];
            require(job.inRound(seat), NotInRound(holder));
            require(verdict != Verdict.Late, VerdictNotAllowed(holder, verdict));
            wages[i] = _judge(job, seat, judgement, serial, BPS);
            // This also removes a seat that the panel convicted while the round was open.
            if (seat.isGuilty() || (seat.resigning && audited)) job.vacate(seat);
        }
        job.auditsPending = !audited;
    }

    function _judgeLate(Job storage job, uint8 index, Judgement[] calldata judgements)
        private
        returns (uint96[] memory wages)
    {
        _requireOneEach(judgements, 1 + job.pipelines[index].size);
        wages = new uint96[](judgements.length);
        LateWork storage late = job.pipelines[index].lateWork;
        for (uint256 i = 0; i < wages.length; ++i) {
            Judgement calldata judgement = judgements[i];
            (address holder, Verdict verdict) = (judgement.seat, judgement.verdict);
            Party storage seat = job.parties[holder];
            require(job.isLate(seat) && seat.pipeline == index, NotInRound(holder));
            require(verdict > Verdict.Outranked, VerdictNotAllowed(holder, verdict));
            wages[i] = _judge(job, seat, judgement, late.serial, late.shareBps);
            if (seat.isGuilty() || (seat.resigning && !job.auditsPending)) job.vacate(seat);
        }
    }

    /// @param partBps The part of a wage that the work is worth, also to an appeal.
    function _judge(
        Job storage job,
        Party storage seat,
        Judgement calldata judgement,
        uint32 serial,
        uint256 partBps
    ) private returns (uint96 paid) {
        Verdict verdict = judgement.verdict;
        if (seat.answerDeadline != 0) {
            uint40 deadline = seat.answerDeadline;
            require(Rules.hasPassed(deadline), ChallengePending(judgement.seat, deadline));
            (seat.defaulted, seat.answerDeadline) = (true, 0);
        }
        bool committed = seat.committedIn == serial;
        require(_allows(job, seat, verdict, committed), VerdictNotAllowed(judgement.seat, verdict));
        Rules.requireRange("usage_bps", judgement.usageBps, 0, BPS);
        if (seat.defaulted || (!committed && verdict != Verdict.Fraud)) return 0;

        uint256 sharePpm = committed ? job.sharePpmAt(seat, judgement.usageBps, partBps) : 0;
        uint96 wage = seat.wageRoundedDown(sharePpm);
        if (Rules.isPaid(verdict)) {
            seat.earned += paid = wage;
            job.awarded += wage;
        } else if (job.appealable) {
            job.awarded += wage;
            job.withheld += wage;
        }
        if (verdict == Verdict.Fraud) seat.accused = true;
        job.recordVerdict(judgement.seat, serial, verdict, sharePpm);
    }

    /// @dev If fewer pipelines than the quorum are paid, the attempt should have waited, and those
    /// that it left behind can earn their whole wage. So a commitment with no sound work behind it
    /// costs no other seat anything, whether or not the validator was in on it.
    /// Late work can be closed only from now on, so its time to be judged starts no sooner. Or the
    /// seats in time could use it up, and have their partners paid unaudited by `dropLate`.
    function _fixLateTerms(Job storage job, Judgement[] calldata judgements) private {
        uint256 paid = 0;
        uint256 pipelines = job.openPipelines & ~_unpaidPipelines(job, judgements);
        for (; pipelines != 0; pipelines >>= 1) {
            paid += pipelines & 1;
        }
        uint40 closeBy = Rules.fromNow(job.terms.judgeTimeout);
        for (uint8 index = 0; index < job.terms.pipelines; ++index) {
            LateWork storage late = job.pipelines[index].lateWork;
            if (late.serial != job.serial) continue;
            late.deadline = uint40(Math.max(late.deadline, closeBy));
            if (paid < job.terms.quorum) late.shareBps = uint16(BPS);
        }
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

    /// @dev It goes by the verdicts, since a seat that resigned has already left its stage.
    function _unpaidPipelines(Job storage job, Judgement[] calldata judgements)
        private
        view
        returns (uint256 pipelines)
    {
        for (uint256 i = 0; i < judgements.length; ++i) {
            Party storage seat = job.parties[judgements[i].seat];
            if (seat.stage == SERVER_STAGE || Rules.isPaid(judgements[i].verdict)) continue;
            pipelines |= uint256(1) << seat.pipeline;
        }
    }

    function _sealedLateWork(Job storage job, uint8 index)
        private
        view
        returns (LateWork storage late)
    {
        late = job.lateWorkOf(index);
        require(late.isSealed, WrongStatus(Status.Training));
    }

    function _allows(Job storage job, Party storage seat, Verdict verdict, bool committed)
        private
        view
        returns (bool)
    {
        if (seat.defaulted) return verdict == Verdict.Fraud;
        bool server = seat.stage == SERVER_STAGE;
        if (!committed) {
            bool chargeable = server || job.awaitsAudit(seat);
            return verdict == Verdict.Absent || (chargeable && verdict == Verdict.Fraud);
        }
        bool delivered = server && !job.serversCommit;
        return !delivered || (verdict != Verdict.Absent && verdict != Verdict.Unverified);
    }

    /// @dev Distinct seats, as many as there are: so each has exactly one verdict.
    function _requireOneEach(Judgement[] calldata judgements, uint256 seats) private pure {
        require(judgements.length == seats, WrongVerdictCount(judgements.length, seats));
        address previous = address(0);
        for (uint256 i = 0; i < seats; ++i) {
            address seat = judgements[i].seat;
            require(seat > previous, VerdictsOutOfOrder(seat));
            previous = seat;
        }
    }
}
