// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import "./Errors.sol";
import "./Types.sol";

/// @title The small rules that every part of a job shares
library Rules {
    /// @dev Numbers a job's events from 1, so that a reader can tell when a log is missing.
    function nextEvent(Job storage job) internal returns (uint32) {
        return ++job.eventCount;
    }

    /// @dev Takes a seat out of its pipeline for good. Its bond is left as it is.
    function vacate(Job storage job, Party storage seat) internal {
        Pipeline storage pipeline = job.pipelines[seat.pipeline];
        seat.standing = Standing.Barred;
        seat.leftAt = fromNow(0);
        // A stage is not a time, though the seat also holds one.
        // slither-disable-next-line incorrect-equality,timestamp
        if (seat.stage == SERVER_STAGE) {
            pipeline.server = address(0);
        } else {
            pipeline.trainers[seat.stage] = address(0);
            ++pipeline.vacancies;
        }
    }

    function recordVerdict(
        Job storage job,
        address seat,
        uint32 serial,
        Verdict verdict,
        uint256 sharePpm
    ) internal {
        uint32 word = uint32((sharePpm << 8) | (uint8(verdict) + 1));
        job.verdicts[seat][(serial + 7) / 8][serial % 8] = word;
    }

    function findingOf(Job storage job, address seat, uint32 serial)
        internal
        view
        returns (Finding memory finding)
    {
        uint32 word = job.verdicts[seat][(serial + 7) / 8][serial % 8];
        if (word == 0) return finding;
        Verdict verdict = Verdict(uint8(word) - 1);
        uint96 wage = wageRoundedDown(job.parties[seat], word >> 8);
        return Finding(true, verdict, wage, isPaid(verdict) ? wage : 0);
    }

    function isPaid(Verdict verdict) internal pure returns (bool) {
        return verdict <= Verdict.Outranked || verdict == Verdict.Late;
    }

    /// @dev Rounded down, so that a pipeline's wages never add up to more than `pipelineWage`.
    function wageRoundedDown(Party storage seat, uint256 sharePpm) internal view returns (uint96) {
        return uint96((seat.ask * sharePpm) / PPM);
    }

    /// @dev The seat's share of its ask, at a given usage, for work that is worth `partBps`.
    function sharePpmAt(Job storage job, Party storage seat, uint256 usageBps, uint256 partBps)
        internal
        view
        returns (uint256)
    {
        uint256 unused = job.terms.meteredBps * (BPS - usageBps);
        return (seat.shareBps * (BPS * BPS - unused) * partBps) / (BPS ** 4 / PPM);
    }

    /// @dev A validator stands behind all credit, since a convict can still be acquitted.
    function spareBond(Job storage job, address node) internal view returns (uint256) {
        Party storage party = job.parties[node];
        uint256 pledged = party.role == Role.Validator ? job.credit : party.damages;
        return Math.saturatingSub(party.bond, pledged);
    }

    /// @dev What a validator's bond has beyond all that the client could claim from it. Its own
    /// fees are no claim, since a validator that is liable loses them.
    function cover(Job storage job, address validator) internal view returns (uint256) {
        Party storage party = job.parties[validator];
        return Math.saturatingSub(uint256(party.bond) + party.earned, promised(job));
    }

    /// @dev What the validator can still award. Its bond covers all that it awards.
    function unspent(Job storage job) internal view returns (uint256) {
        return Math.min(uint256(job.budget) + job.credit, job.terms.validatorBond) - promised(job);
    }

    /// @dev What is awarded, and the most that the open late work can add to it.
    function promised(Job storage job) internal view returns (uint256) {
        uint256 late = job.latePipelines;
        return late == 0 ? job.awarded : job.awarded + late * job.terms.pipelineWage;
    }

    /// @dev What is left once the rounds to come are set aside.
    function reserve(Job storage job) internal view returns (uint96) {
        uint256 roundsLeft = isRunning(job) ? job.terms.rounds - job.roundsDone : 0;
        return uint96(Math.saturatingSub(unspent(job), roundsLeft * roundCost(job)));
    }

    /// @dev The part of the budget that is taken.
    function spent(Job storage job) internal view returns (uint96) {
        return job.awarded - job.credit;
    }

    /// @dev What the verdicts so far cost the client.
    function bill(Job storage job) internal view returns (uint96) {
        return uint96(Math.saturatingSub(spent(job), job.withheld));
    }

    /// @dev The most that one attempt can cost.
    function roundCost(Job storage job) internal view returns (uint256) {
        Terms storage terms = job.terms;
        uint256 wages = uint256(terms.pipelines) * terms.pipelineWage;
        return wages + terms.validatorFee + terms.standbyFee;
    }

    function requireValidator(Job storage job) internal view {
        if (msg.sender != job.validator) revert NotValidator(job.validator);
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

    function inRound(Job storage job, Party storage seat) internal view returns (bool) {
        return seat.standing == Standing.Seated && isOpen(job, seat.pipeline);
    }

    function isLate(Job storage job, Party storage seat) internal view returns (bool) {
        return seat.standing == Standing.Seated && job.pipelines[seat.pipeline].late;
    }

    /// @dev Whether a pipeline has work that is not yet closed. Nothing can then change it.
    function isBusy(Job storage job, uint256 pipeline) internal view returns (bool) {
        return isOpen(job, pipeline) || job.pipelines[pipeline].late;
    }

    function isWorking(Job storage job, Party storage seat) internal view returns (bool) {
        return seat.standing == Standing.Seated && isBusy(job, seat.pipeline);
    }

    /// @dev Whether a running job has had its last round, and waits for its late work.
    function isFinishing(Job storage job) internal view returns (bool) {
        return job.stopping != EndReason.None && job.openPipelines == 0 && !job.auditsPending;
    }

    function lateWorkOf(Job storage job, uint8 index) internal view returns (LateWork storage) {
        require(job.pipelines[index].late, NotLate(index));
        return job.pipelines[index].lateWork;
    }

    /// @dev Frees a late pipeline for the next attempt.
    function endLateWork(Job storage job, uint8 index) internal {
        job.pipelines[index].late = false;
        --job.latePipelines;
    }

    /// @dev Whether the seat worked in an attempt whose audits have not finished.
    function awaitsAudit(Job storage job, Party storage seat) internal view returns (bool) {
        return job.auditsPending && seat.committedIn > job.auditedThrough;
    }

    function hasPanel(Job storage job) internal view returns (bool) {
        return job.terms.panelPool != 0 || job.panel.length != 0;
    }

    /// @dev Whether there is a standby that could still take over.
    function hasStandby(Job storage job) internal view returns (bool) {
        address standby = job.terms.standby;
        return standby != address(0) && standby != job.validator && job.status != Status.Posted;
    }

    /// @dev Whether settlement would take the party's whole bond.
    function isGuilty(Party storage party) internal view returns (bool) {
        return party.accused || party.convicted || party.defaulted;
    }

    /// @dev Whether a node is the client or one of the validators.
    function isPrincipal(Job storage job, address node) internal view returns (bool) {
        return node == job.client || node == job.terms.validator || node == job.terms.standby;
    }

    function isOnNamedPanel(Job storage job, address node) internal view returns (bool) {
        uint256 size = job.panel.length;
        for (uint256 i = 0; i < size; ++i) {
            if (job.panel[i] == node) return true;
        }
        return false;
    }

    function fromNow(uint32 timeout) internal view returns (uint40) {
        return uint40(block.timestamp) + timeout;
    }

    function hasPassed(uint40 deadline) internal view returns (bool) {
        // A block's producer can move its time by seconds; the floor leaves far more than that.
        // slither-disable-next-line timestamp
        return block.timestamp > deadline;
    }

    function requirePassed(uint40 deadline) internal view {
        require(hasPassed(deadline), TooEarly(deadline));
    }

    function requireBefore(uint40 deadline) internal view {
        require(!hasPassed(deadline), TooLate(deadline));
    }

    function requireWithin(uint256 length, uint256 limit) internal pure {
        require(length <= limit, TooLong(length, limit));
    }

    function requireRange(string memory term, uint256 value, uint256 least, uint256 most)
        internal
        pure
    {
        require(least <= value && value <= most, TermOutOfRange(term, value, least, most));
    }

    /// @dev `first`, and then a payment of `each` to every payee.
    function split(Transfer memory first, address[] memory payees, uint96 each)
        internal
        pure
        returns (Transfer[] memory transfers)
    {
        transfers = new Transfer[](1 + payees.length);
        transfers[0] = first;
        for (uint256 i = 0; i < payees.length; ++i) {
            transfers[1 + i] = Transfer(payees[i], 0, 0, each);
        }
    }

    function only(Transfer memory change) internal pure returns (Transfer[] memory) {
        return split(change, new address[](0), 0);
    }
}
