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
/// secret and the commitments decide which segments are audited.
library Rounds {
    using Rules for Job;

    bytes32 private constant COMMITMENT_TYPE = keccak256(
        "Commitment(uint256 job,uint32 round,uint8 attempt,uint8 pipeline,uint8 stage,"
        "bytes32 model,bytes32 update,bytes32 trace)"
    );

    function open(Job storage job, bytes32 secretHash, uint64 pipelines, uint32 staffings)
        external
    {
        job.requireValidator();
        job.requireStatus(Status.Hiring);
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
        for (uint256 i = 0; i < commitments.length; ++i) {
            _record(job, commitments[i], _signingHash(job, domain, commitments[i]));
        }
        if (job.status != Status.Training) return;
        if (!job.serversCommit) _noteDelivery(job);
        // Servers count too: a trainer that posts first must not be able to shut its server out.
        if (job.seatsAwaited == 0) _seal(job);
    }

    function seal(Job storage job) external {
        job.requireStatus(Status.Training);
        bool givenUp = job.stopping == EndReason.Abandoned;
        if (!givenUp) Rules.requirePassed(job.deadline - job.terms.judgeTimeout);
        _seal(job);
    }

    function _record(Job storage job, SignedCommitment calldata signed, bytes32 digest) private {
        address holder = _holder(job, signed.pipeline, signed.stage);
        require(_signer(digest, signed) == holder, BadSignature(holder));

        Party storage seat = job.parties[holder];
        uint32 serial = job.serial;
        if (seat.committedIn == serial) {
            if (seat.commitment == bytes20(digest) || seat.defaulted) return;
            seat.defaulted = true;
            emit Equivocated(job.id, job.nextEvent(), holder, signed);
            return;
        }

        require(job.status == Status.Training, AlreadySealed(holder));
        seat.committedIn = serial;
        seat.commitment = bytes20(digest);
        --job.seatsAwaited;
        emit Committed(job.id, job.nextEvent(), holder, signed);
    }

    function _noteDelivery(Job storage job) private {
        Party storage seat = job.parties[msg.sender];
        uint32 serial = job.serial;
        if (seat.stage != SERVER_STAGE || !job.inRound(seat) || seat.committedIn == serial) return;
        Pipeline storage pipeline = job.pipelines[seat.pipeline];
        for (uint256 stage = pipeline.size; stage != 0; --stage) {
            if (job.parties[pipeline.trainers[stage - 1]].committedIn != serial) return;
        }
        seat.committedIn = serial;
        --job.seatsAwaited;
        emit Delivered(job.id, job.nextEvent(), msg.sender);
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

    function _holder(Job storage job, uint8 index, uint8 stage) private view returns (address) {
        Pipeline storage pipeline = job.pipelines[index];
        if (job.isOpen(index)) {
            if (stage < pipeline.size) return pipeline.trainers[stage];
            if (stage == SERVER_STAGE && job.serversCommit) return pipeline.server;
        }
        revert NoSuchSeat(index, stage);
    }

    function _signingHash(Job storage job, bytes32 domain, SignedCommitment calldata signed)
        private
        view
        returns (bytes32)
    {
        bytes memory place = abi.encode(COMMITMENT_TYPE, job.id, job.roundsDone + 1, job.attempt);
        bytes32 model = job.models[job.roundsDone];
        bytes memory work =
            abi.encode(signed.pipeline, signed.stage, model, signed.update, signed.trace);
        return MessageHashUtils.toTypedDataHash(domain, keccak256(bytes.concat(place, work)));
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
