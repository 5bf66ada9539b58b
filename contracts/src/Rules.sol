// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "./Errors.sol";
import "./Types.sol";

/// @title The small rules that every part of a job shares
library Rules {
    /// @dev Takes a seat out of its pipeline for good. Its bond is left as it is.
    function vacate(Job storage job, Seat storage seat) internal {
        Pipeline storage pipeline = job.pipelines[seat.pipeline];
        seat.standing = Standing.Barred;
        if (seat.stage == SERVER_STAGE) {
            pipeline.server = address(0);
        } else {
            pipeline.trainers[seat.stage] = address(0);
            ++pipeline.vacancies;
        }
    }

    function requireValidator(Job storage job) internal view {
        if (msg.sender != job.terms.validator) revert NotValidator(job.terms.validator);
    }

    function requireStatus(Job storage job, Status status) internal view {
        if (job.status != status) revert WrongStatus(job.status);
    }

    function requireRunning(Job storage job) internal view {
        if (!isRunning(job)) revert WrongStatus(job.status);
    }

    function isRunning(Job storage job) internal view returns (bool) {
        return job.status < Status.Ended;
    }

    function isOpen(Job storage job, uint256 pipeline) internal view returns (bool) {
        return (job.openPipelines >> pipeline) & 1 == 1;
    }

    function inRound(Job storage job, Seat storage seat) internal view returns (bool) {
        return seat.standing == Standing.Seated && isOpen(job, seat.pipeline);
    }

    /// @dev Whether settlement would burn the seat's bond and keep its wages.
    function isGuilty(Seat storage seat) internal view returns (bool) {
        return seat.accused || seat.convicted || seat.equivocated;
    }

    /// @return The member's index, or the panel's length for anyone else.
    function panelIndex(Job storage job, address node) internal view returns (uint256) {
        uint256 size = job.panel.length;
        for (uint256 i = 0; i < size; ++i) {
            if (job.panel[i] == node) return i;
        }
        return size;
    }

    /// @dev Rounded down, so that a pipeline's wages never add up to more than `pipelineWage`.
    function wageRoundedDown(Job storage job, Seat storage seat) internal view returns (uint96) {
        uint256 whole = job.terms.pipelineWage;
        uint256 serverWage = (whole * job.terms.serverShareBps) / BPS;
        if (seat.stage == SERVER_STAGE) return uint96(serverWage);
        return uint96(((whole - serverWage) * seat.shareBps) / BPS);
    }

    /// @dev What the budget sets aside for each round.
    function roundCost(Job storage job) internal view returns (uint256) {
        return job.terms.validatorFee + uint256(job.terms.pipelines) * job.terms.pipelineWage;
    }

    function fromNow(uint32 timeout) internal view returns (uint40) {
        return uint40(block.timestamp) + timeout;
    }

    function hasPassed(uint40 deadline) internal view returns (bool) {
        // A block's producer can move its time by seconds; terms should leave far more than that.
        // slither-disable-next-line timestamp
        return block.timestamp > deadline;
    }

    function requireWithin(uint256 length, uint256 limit) internal pure {
        require(length <= limit, TooLong(length, limit));
    }

    /// @dev First attempts get neighbouring keys, so 256 rounds share one word of a bitmap.
    function attemptKey(uint32 round, uint8 attempt) internal pure returns (uint256) {
        return (uint256(attempt) << 32) | round;
    }
}
