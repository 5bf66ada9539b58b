// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {MessageHashUtils} from "@openzeppelin/contracts/utils/cryptography/MessageHashUtils.sol";

import "./Errors.sol";
import "./Events.sol";
import {Rules} from "./Rules.sol";
import "./Types.sol";

/// @title Opening a round, and the commitments to it
/// @dev Once a round is sealed, who committed and to what is fixed. Only then can the validator's
/// secret and the commitments decide which segments are audited. The same holds of the late work
/// of each pipeline that a round goes on without, which therefore has a secret of its own.
library Rounds {
    using Rules for Job;

    /// @dev What commitments are made to: the open attempt, or one pipeline's late work.
    struct Scope {
        bytes32 domain;
        bytes32 model;
        uint32 serial;
        uint32 round;
        uint8 attempt;
        uint64 pipelines;
        bool taking; // It is not sealed.
    }

    bytes32 private constant COMMITMENT_TYPE = keccak256(
        "Commitment(uint256 job,uint32 round,uint8 attempt,uint8 pipeline,uint8 stage,"
        "bytes32 model,bytes32 update,bytes32 trace)"
    );

    function open(Job storage job, bytes32 secretHash, uint64 pipelines, uint32 staffings)
        external
    {
        job.requireValidator();
        job.requireStatus(Status.Hiring);
        require(job.stopping == EndReason.None || job.auditsPending, NoMoreRounds());
        require(staffings == job.staffings, SeatsChanged());
        require(pipelines != 0 && pipelines >> job.terms.pipelines == 0, BadPipelines(pipelines));
        uint16 seats = 0;
        for (uint8 index = 0; pipelines >> index != 0; ++index) {
            if ((pipelines >> index) & 1 == 0) continue;
            Pipeline storage pipeline = job.pipelines[index];
            require(
                pipeline.server != address(0) && pipeline.size != 0 && pipeline.vacancies == 0,
                NotStaffed(index)
            );
            require(!pipeline.late, PipelineBusy(index));
            seats += 1 + pipeline.size;
        }

        // The job's own deadline leaves time to judge, or anyone could wind it up at the instant
        // that one seat is late.
        uint40 commitDeadline = Rules.fromNow(job.terms.roundTimeout);
        job.deadline = commitDeadline + job.terms.judgeTimeout;
        job.status = Status.Training;
        ++job.serial;
        uint32 round = job.roundsDone + 1;
        job.attempt = _nextAttempt(job, round);
        job.openPipelines = pipelines;
        job.seatsInRound = seats;
        job.seatsAwaited = seats;
        job.secretHash = secretHash;
        Opening memory opening =
            Opening(round, job.attempt, pipelines, secretHash, commitDeadline, job.deadline);
        emit RoundOpened(job.id, job.nextEvent(), opening);
    }

    /// @dev The most frequent call, so it is compiled into `Jobs` and spares a delegate call.
    function commit(
        Job storage job,
        bytes32 domain,
        uint32 round,
        uint8 attempt,
        SignedCommitment[] calldata commitments
    ) internal {
        if (job.openPipelines == 0) revert WrongStatus(job.status);
        if (round != job.roundsDone + 1 || attempt != job.attempt) {
            revert WrongAttempt(job.roundsDone + 1, job.attempt);
        }
        bool taking = job.status == Status.Training;
        Scope memory scope = Scope(
            domain, job.models[round - 1], job.serial, round, attempt, job.openPipelines, taking
        );
        job.seatsAwaited -= _take(job, scope, commitments);
        // Servers count too: a trainer that posts first must not be able to shut its server out.
        if (taking && job.seatsAwaited == 0) _seal(job);
    }

    /// @dev The signatures are those that would have been good in time.
    function commitLate(
        Job storage job,
        bytes32 domain,
        uint32 round,
        uint8 attempt,
        SignedCommitment[] calldata commitments
    ) external {
        uint8 index = commitments[0].pipeline;
        LateWork storage late = job.lateWorkOf(index);
        if (round != late.round || attempt != late.attempt) {
            revert WrongAttempt(late.round, late.attempt);
        }
        bool taking = !late.isSealed;
        Scope memory scope =
            Scope(domain, late.model, late.serial, round, attempt, uint64(1) << index, taking);
        late.seatsAwaited -= uint8(_take(job, scope, commitments));
        if (taking && late.seatsAwaited == 0) _sealLate(job, index);
    }

    function seal(Job storage job) external {
        job.requireStatus(Status.Training);
        bool givenUp = job.stopping == EndReason.Abandoned;
        if (!givenUp) Rules.requirePassed(job.deadline - job.terms.judgeTimeout);
        _seal(job);
    }

    function sealLate(Job storage job, uint8 index) external {
        LateWork storage late = job.lateWorkOf(index);
        require(!late.isSealed, WrongStatus(Status.Judging));
        Rules.requirePassed(late.commitDeadline);
        _sealLate(job, index);
    }

    /// @dev A latecomer may have committed, and the round may be sealed, since the chain does not
    /// see who has delivered. It sees at the close whether the quorum's work was worth paying for.
    function declareQuorum(Job storage job, Latecomer[] calldata latecomers) external {
        job.requireValidator();
        if (job.openPipelines == 0) revert WrongStatus(job.status);
        require(job.terms.quorum != 0, NoQuorum());
        for (uint256 i = 0; i < latecomers.length; ++i) {
            _leaveBehind(job, latecomers[i]);
        }
        uint256 inTime = 0;
        for (uint8 index = 0; job.openPipelines >> index != 0; ++index) {
            if (!job.isOpen(index)) continue;
            Pipeline storage pipeline = job.pipelines[index];
            for (uint256 stage = 0; stage < pipeline.size; ++stage) {
                address trainer = pipeline.trainers[stage];
                require(job.parties[trainer].committedIn == job.serial, NotCommitted(trainer));
            }
            ++inTime;
        }
        require(inTime >= job.terms.quorum, BelowQuorum(inTime, job.terms.quorum));
        emit QuorumReached(job.id, job.nextEvent(), latecomers, job.reserve());
        if (job.status == Status.Training) _seal(job);
    }

    function _leaveBehind(Job storage job, Latecomer calldata latecomer) private {
        uint8 index = latecomer.pipeline;
        require(job.isOpen(index), NoSuchPipeline(index));
        Pipeline storage pipeline = job.pipelines[index];
        uint8 awaited = 0;
        for (uint256 stage = 0; stage <= pipeline.size; ++stage) {
            address holder = stage < pipeline.size ? pipeline.trainers[stage] : pipeline.server;
            Party storage seat = job.parties[holder];
            require(seat.challengedIn != job.serial, AlreadyChallenged(holder));
            if (seat.committedIn != job.serial) ++awaited;
        }
        job.openPipelines ^= uint64(1) << index;
        job.seatsInRound -= 1 + pipeline.size;
        job.seatsAwaited -= awaited;
        ++job.latePipelines;
        pipeline.late = true;
        pipeline.lateWork = LateWork({
            serial: job.serial,
            round: job.roundsDone + 1,
            attempt: job.attempt,
            isSealed: awaited == 0 || job.status == Status.Judging,
            seatsAwaited: awaited,
            shareBps: job.terms.lateShareBps,
            commitDeadline: job.deadline - job.terms.judgeTimeout,
            deadline: job.deadline,
            model: job.models[job.roundsDone],
            secretHash: latecomer.secretHash
        });
    }

    /// @return seats Those that had not committed or delivered before.
    function _take(Job storage job, Scope memory scope, SignedCommitment[] calldata commitments)
        private
        returns (uint16 seats)
    {
        for (uint256 i = 0; i < commitments.length; ++i) {
            if (_record(job, scope, commitments[i])) ++seats;
        }
        if (scope.taking && !job.serversCommit && _noteDelivery(job, scope)) ++seats;
    }

    function _record(Job storage job, Scope memory scope, SignedCommitment calldata signed)
        private
        returns (bool first)
    {
        address holder = _holder(job, scope, signed.pipeline, signed.stage);
        bytes32 digest = _signingHash(job, scope, signed);
        require(_signer(digest, signed) == holder, BadSignature(holder));

        Party storage seat = job.parties[holder];
        if (seat.committedIn == scope.serial) {
            if (seat.commitment == bytes20(digest) || seat.defaulted) return false;
            seat.defaulted = true;
            emit Equivocated(job.id, job.nextEvent(), holder, signed);
            return false;
        }

        require(scope.taking, AlreadySealed(holder));
        seat.committedIn = scope.serial;
        seat.commitment = bytes20(digest);
        emit Committed(job.id, job.nextEvent(), holder, signed);
        return true;
    }

    function _noteDelivery(Job storage job, Scope memory scope) private returns (bool) {
        Party storage seat = job.parties[msg.sender];
        uint32 serial = scope.serial;
        if (seat.stage != SERVER_STAGE || seat.standing != Standing.Seated) return false;
        if (!_covers(scope, seat.pipeline) || seat.committedIn == serial) return false;
        Pipeline storage pipeline = job.pipelines[seat.pipeline];
        for (uint256 stage = pipeline.size; stage != 0; --stage) {
            if (job.parties[pipeline.trainers[stage - 1]].committedIn != serial) return false;
        }
        seat.committedIn = serial;
        emit Delivered(job.id, job.nextEvent(), msg.sender);
        return true;
    }

    function _sealLate(Job storage job, uint8 index) private {
        job.pipelines[index].lateWork.isSealed = true;
        emit LateWorkSealed(job.id, job.nextEvent(), index);
    }

    function _seal(Job storage job) private {
        job.status = Status.Judging;
        job.deadline = Rules.fromNow(job.terms.judgeTimeout);
        emit RoundSealed(job.id, job.nextEvent(), job.deadline);
    }

    /// @dev No number comes twice, not after a rollback either, so no old signature is good again.
    function _nextAttempt(Job storage job, uint32 round) private view returns (uint8 attempt) {
        attempt = 1;
        while (job.attempts[round][attempt].serial != 0) ++attempt;
    }

    function _holder(Job storage job, Scope memory scope, uint8 index, uint8 stage)
        private
        view
        returns (address)
    {
        Pipeline storage pipeline = job.pipelines[index];
        if (_covers(scope, index)) {
            if (stage < pipeline.size) return pipeline.trainers[stage];
            if (stage == SERVER_STAGE && job.serversCommit) return pipeline.server;
        }
        revert NoSuchSeat(index, stage);
    }

    function _signingHash(Job storage job, Scope memory scope, SignedCommitment calldata signed)
        private
        view
        returns (bytes32)
    {
        bytes memory place = abi.encode(COMMITMENT_TYPE, job.id, scope.round, scope.attempt);
        bytes memory work =
            abi.encode(signed.pipeline, signed.stage, scope.model, signed.update, signed.trace);
        return MessageHashUtils.toTypedDataHash(scope.domain, keccak256(bytes.concat(place, work)));
    }

    function _covers(Scope memory scope, uint8 pipeline) private pure returns (bool) {
        return (scope.pipelines >> pipeline) & 1 == 1;
    }

    /// @return signer Zero if the signature is malformed.
    function _signer(bytes32 digest, SignedCommitment calldata signed)
        private
        pure
        returns (address signer)
    {
        // Every error also gives the zero address, which holds no seat.
        // slither-disable-next-line unused-return
        (signer,,) = ECDSA.tryRecover(digest, signed.v, signed.r, signed.s);
    }
}
