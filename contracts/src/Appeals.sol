// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {BitMaps} from "@openzeppelin/contracts/utils/structs/BitMaps.sol";

import "./Errors.sol";
import "./Events.sol";
import {Lifecycle} from "./Lifecycle.sol";
import {Rules} from "./Rules.sol";
import "./Types.sol";

/// @title Disputing a verdict or an aggregate before the panel
/// @dev An appeal's bond is held apart from the budget. Nobody gains from another's loss: what is
/// lost is burnt, and a vote earns the same fee whichever way it goes.
library Appeals {
    using BitMaps for BitMaps.BitMap;
    using Rules for Job;
    using Rules for Seat;

    // A library cannot say `payable`; it sees the value that was sent to `Jobs.appeal`.
    // slither-disable-next-line msg-value-in-nonpayable
    function file(Job storage job, uint32 round, uint8 attempt, address subject) external {
        if (job.status == Status.Settled) revert WrongStatus(job.status);
        require(job.isRunning() || !Rules.hasPassed(job.deadline), TooLate(job.deadline));
        Decision storage decision = job.decisions[subject][Rules.attemptKey(round, attempt)];
        require(!decision.appealed, AlreadyAppealed());
        bool byClient = msg.sender == job.client;
        require(
            byClient
                ? job.accepted[subject].get(Rules.attemptKey(round, attempt))
                : msg.sender == subject && decision.seatMayAppeal,
            NotAppealable()
        );
        uint256 bond = job.terms.appealBond;
        require(msg.value == bond, WrongAppealBond(msg.value, bond));

        decision.appealed = true;
        ++job.openAppeals;
        Appeal storage appeal = job.appeals[++job.appealCount];
        appeal.subject = subject;
        appeal.deadline = Rules.fromNow(job.terms.hearingTimeout);
        appeal.byClient = byClient;
        appeal.open = true;
        appeal.againstFraud = decision.fraud;
        appeal.withheld = decision.withheld;
        emit AppealFiled(
            job.id, job.appealCount, msg.sender, round, attempt, subject, appeal.deadline
        );
    }

    function vote(Job storage job, uint32 id, Ruling ruling) external {
        Appeal storage appeal = job.appeals[id];
        require(appeal.open, AppealNotOpen(id));
        require(!Rules.hasPassed(appeal.deadline), TooLate(appeal.deadline));
        require(ruling != Ruling.Dismissed, NotAVote());
        uint256 size = job.panel.length;
        uint256 index = job.panelIndex(msg.sender);
        require(index < size, NotOnPanel(msg.sender));
        require((appeal.voters >> index) & 1 == 0, AlreadyVoted(msg.sender));

        appeal.voters |= uint8(1 << index);
        uint256 agreeing = ++appeal.votes[uint8(ruling)];
        // An empty reserve must not block a vote, and no fee may touch the money for wages.
        uint96 fee = job.terms.panelFee < job.reserve ? job.terms.panelFee : job.reserve;
        job.reserve -= fee;
        job.seats[msg.sender].earned += fee;
        emit Voted(job.id, id, msg.sender, ruling, fee);

        if (2 * agreeing > size) _conclude(job, id, ruling);
        else if (appeal.voters == (1 << size) - 1) _conclude(job, id, _byDefault(appeal, size));
    }

    function resolve(Job storage job, uint32 id) external {
        Appeal storage appeal = job.appeals[id];
        require(appeal.open, AppealNotOpen(id));
        require(Rules.hasPassed(appeal.deadline), TooEarly(appeal.deadline));
        _conclude(job, id, _byDefault(appeal, job.panel.length));
    }

    function _conclude(Job storage job, uint32 id, Ruling ruling) private {
        Appeal storage appeal = job.appeals[id];
        appeal.open = false;
        --job.openAppeals;
        bool won = ruling == Ruling.Restored || ruling == Ruling.Overturned;
        if (won) _remedy(job, appeal, ruling == Ruling.Overturned);

        Seat storage seat = job.seats[appeal.subject];
        emit AppealResolved(
            job.id,
            id,
            ruling,
            won ? appeal.withheld : 0,
            seat.isGuilty(),
            seat.standing == Standing.Barred,
            job.validatorConvicted,
            job.feesForfeited
        );
        if (job.feesForfeited && job.isRunning()) Lifecycle.end(job, EndReason.Overturned, "", 0);

        // The registry is this deployment's own, and the amount is the bond that `file` took.
        // slither-disable-start arbitrary-send-eth
        uint256 bond = job.terms.appealBond;
        if (ruling == Ruling.Upheld) job.registry.burn{value: bond}();
        else job.registry.credit{value: bond}(appeal.byClient ? job.client : appeal.subject);
        // slither-disable-end arbitrary-send-eth
    }

    function _remedy(Job storage job, Appeal storage appeal, bool shownFalse) private {
        Seat storage seat = job.seats[appeal.subject];
        if (!appeal.byClient) {
            seat.earned += appeal.withheld;
            if (appeal.againstFraud) seat.accused = false;
            if (shownFalse) job.validatorConvicted = job.feesForfeited = true;
        } else if (appeal.subject == address(0)) {
            job.feesForfeited = true;
            if (shownFalse) job.validatorConvicted = true;
        } else if (shownFalse) {
            // The validator is unharmed, since honest sampling can miss a forged segment.
            seat.convicted = true;
            if (seat.standing == Standing.Seated && !job.inRound(seat)) job.vacate(seat);
        }
    }

    /// @dev The ruling when none has a majority. A vote to overturn is also a vote that the
    /// validator's burden was not met.
    function _byDefault(Appeal storage appeal, uint256 size) private view returns (Ruling) {
        uint256 against =
            appeal.votes[uint8(Ruling.Restored)] + appeal.votes[uint8(Ruling.Overturned)];
        return !appeal.byClient || 2 * against > size ? Ruling.Restored : Ruling.Dismissed;
    }
}
