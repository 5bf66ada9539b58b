// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "./Errors.sol";
import "./Events.sol";
import {Panels} from "./Panels.sol";
import {Remedies} from "./Remedies.sol";
import {Rules} from "./Rules.sol";
import {Settlement} from "./Settlement.sol";
import "./Types.sol";

/// @title Disputing a verdict, an aggregate or the delivery of the model before a panel
/// @dev A panel is drawn by the hash of the block that holds the appeal, which the appellant
/// cannot know as it files. Votes are committed and then revealed, so that none can be copied.
library Appeals {
    using Rules for Job;

    /// @dev The bond is collected before anything is checked, since a token can call back.
    function file(Job storage job, Decision calldata decision, bytes calldata evidence) external {
        // slither-disable-next-line reentrancy-events
        Settlement.collect(job.registry, msg.sender == job.client ? job.terms.appealBond : 0);
        if (job.status == Status.Settled) revert WrongStatus(job.status);
        if (!job.isRunning()) Rules.requireBefore(job.deadline);
        Rules.requireWithin(evidence.length, MAX_TEXT_BYTES);
        uint32 id = _open(job, decision);
        emit AppealFiled(job.id, job.nextEvent(), id, msg.sender, decision, evidence);
        if (job.terms.panelPool == 0) _convene(job, id, job.panel);
        else job.appeals[id].drawBlock = uint64(block.number);

        if (msg.sender == job.client) return;
        Party storage seat = job.parties[msg.sender];
        uint32 serial = job.attempts[decision.round][decision.attempt].serial;
        // A conviction bars the seat, so it has at most one, and its bond for that is still locked.
        if (job.findingOf(msg.sender, serial).verdict == Verdict.Fraud) seat.appealBond = 0;
        else job.registry.lock(msg.sender, job.terms.appealBond);
    }

    function commitVote(Job storage job, uint32 id, bytes32 hash) external {
        (Appeal storage appeal, Ballot storage ballot) = _ballot(job, id);
        Rules.requireBefore(appeal.ballotDeadline);
        require(ballot.hash == 0 && hash != 0, AlreadyVoted(msg.sender));
        ballot.hash = hash;
        ++appeal.ballotsCast;
        emit VoteCommitted(job.id, job.nextEvent(), id, msg.sender, hash);
    }

    function revealVote(
        Job storage job,
        Network storage network,
        uint32 id,
        Ruling ruling,
        bytes32 salt
    ) external {
        (Appeal storage appeal, Ballot storage ballot) = _ballot(job, id);
        if (appeal.ballotsCast < appeal.panel.length) Rules.requirePassed(appeal.ballotDeadline);
        Rules.requireBefore(appeal.ballotDeadline + job.terms.challengeTimeout);
        require(!ballot.opened, AlreadyVoted(msg.sender));
        require(keccak256(abi.encode(msg.sender, ruling, salt)) == ballot.hash, WrongBallot());
        ballot.opened = true;
        ballot.ruling = ruling;
        emit Voted(job.id, job.nextEvent(), id, msg.sender, ruling);
        if (++appeal.ballotsOpened == appeal.ballotsCast) _count(job, network, id);
    }

    function resolve(Job storage job, Network storage network, uint32 id) external {
        Appeal storage appeal = job.appeals[id];
        require(appeal.open, AppealNotOpen(id));
        if (appeal.drawBlock != 0) return _draw(job, network, id);
        Rules.requirePassed(appeal.ballotDeadline + job.terms.challengeTimeout);
        _count(job, network, id);
    }

    function _open(Job storage job, Decision calldata decision) private returns (uint32 id) {
        bool byClient = msg.sender == job.client;
        require(job.appealable && _mayAppeal(job, decision, byClient), NotAppealable());
        bytes32 key = keccak256(abi.encode(decision, byClient));
        require(!job.appealed[key], AlreadyAppealed());
        job.appealed[key] = true;
        ++job.openAppeals;
        ++job.parties[decision.subject].openAppeals;
        id = ++job.appealCount;
        Appeal storage appeal = job.appeals[id];
        appeal.decision = decision;
        appeal.byClient = byClient;
        appeal.open = true;
    }

    function _draw(Job storage job, Network storage network, uint32 id) private {
        Appeal storage appeal = job.appeals[id];
        bytes32 hash = blockhash(appeal.drawBlock);
        // There is no hash for this very block, nor for one that is over 256 blocks old.
        if (hash == 0) {
            appeal.drawBlock = uint64(block.number);
            return;
        }
        bytes32 seed = keccak256(abi.encode(hash, job.id, id));
        address[] memory panel = Panels.choose(network, job, seed, appeal.drawBlock);
        appeal.drawBlock = 0;
        ++appeal.draws;
        for (uint256 i = 0; i < panel.length; ++i) {
            ++network.volunteer[panel[i]].hearings;
        }
        _convene(job, id, panel);
    }

    function _convene(Job storage job, uint32 id, address[] memory panel) private {
        Appeal storage appeal = job.appeals[id];
        appeal.panel = panel;
        appeal.ballotDeadline = Rules.fromNow(job.terms.hearingTimeout);
        uint40 deadline = appeal.ballotDeadline + job.terms.challengeTimeout;
        emit PanelConvened(job.id, job.nextEvent(), id, panel, appeal.ballotDeadline, deadline);
    }

    function _count(Job storage job, Network storage network, uint32 id) private {
        Appeal storage appeal = job.appeals[id];
        bool drawn = appeal.draws != 0;
        uint256 members = appeal.panel.length;
        // A pool that has shrunk leaves places empty, so that no drawn member decides alone.
        uint256 size = drawn ? DRAWN_PANEL : members;
        (Ruling ruling, bool decided) = _majority(appeal, size);
        for (uint256 i = 0; drawn && i < members; ++i) {
            Panels.discharge(network, appeal.panel[i], !appeal.ballots[i].opened, !decided);
        }
        if (drawn && !decided && appeal.ballotsOpened < size && appeal.draws < MAX_DRAWS) {
            return _drawAgain(job, id);
        }
        appeal.open = false;
        --job.openAppeals;
        --job.parties[appeal.decision.subject].openAppeals;
        Remedies.enforce(job, id, ruling, _earners(appeal, ruling, decided));
    }

    function _drawAgain(Job storage job, uint32 id) private {
        Appeal storage appeal = job.appeals[id];
        delete appeal.panel;
        delete appeal.ballots;
        (appeal.ballotsCast, appeal.ballotsOpened) = (0, 0);
        appeal.drawBlock = uint64(block.number);
        // The registry is this deployment's own, and these calls to it call nobody.
        // slither-disable-next-line reentrancy-events
        emit PanelConvened(job.id, job.nextEvent(), id, new address[](0), 0, 0);
    }

    /// @dev A vote to overturn is also a vote that the validator's burden was not met.
    function _majority(Appeal storage appeal, uint256 size)
        private
        view
        returns (Ruling, bool decided)
    {
        uint256[] memory votes = new uint256[](4);
        for (uint256 i = 0; i < size; ++i) {
            if (appeal.ballots[i].opened) ++votes[uint8(appeal.ballots[i].ruling)];
        }
        for (uint8 ruling = 0; ruling < votes.length; ++ruling) {
            if (2 * votes[ruling] > size) return (Ruling(ruling), true);
        }
        uint256 against = votes[uint8(Ruling.Restored)] + votes[uint8(Ruling.Overturned)];
        return 2 * against > size ? (Ruling.Restored, true) : (Ruling.Dismissed, false);
    }

    /// @dev Those on the side that won, or all who voted if none did. A guess can lose the fee.
    function _earners(Appeal storage appeal, Ruling ruling, bool decided)
        private
        view
        returns (address[] memory earners)
    {
        address[] memory found = new address[](appeal.panel.length);
        uint256 count = 0;
        for (uint256 i = 0; i < found.length; ++i) {
            Ballot storage ballot = appeal.ballots[i];
            bool agrees = ballot.ruling == ruling || (_against(ballot.ruling) && _against(ruling));
            if (!ballot.opened || (decided && !agrees)) continue;
            found[count] = appeal.panel[i];
            ++count;
        }
        earners = new address[](count);
        for (uint256 i = 0; i < count; ++i) {
            earners[i] = found[i];
        }
    }

    function _ballot(Job storage job, uint32 id)
        private
        view
        returns (Appeal storage appeal, Ballot storage)
    {
        appeal = job.appeals[id];
        require(appeal.open, AppealNotOpen(id));
        uint256 size = appeal.panel.length;
        for (uint256 i = 0; i < size; ++i) {
            if (appeal.panel[i] == msg.sender) return (appeal, appeal.ballots[i]);
        }
        revert NotOnPanel(msg.sender);
    }

    function _mayAppeal(Job storage job, Decision calldata decision, bool byClient)
        private
        view
        returns (bool)
    {
        (address subject, uint32 round) = (decision.subject, decision.round);
        if (round == 0) {
            bool owed = job.status == Status.Ended && job.roundsDone != 0;
            return byClient && owed && subject == address(0) && decision.attempt == 0;
        }
        Attempt storage attempt = job.attempts[round][decision.attempt];
        if (subject == address(0)) return byClient && attempt.closed;
        Finding memory finding = job.findingOf(subject, attempt.serial);
        if (!finding.exists || job.parties[subject].standing == Standing.Released) return false;
        bool paid = Rules.isPaid(finding.verdict);
        return byClient ? paid : msg.sender == subject && !paid;
    }

    function _against(Ruling ruling) private pure returns (bool) {
        return ruling == Ruling.Restored || ruling == Ruling.Overturned;
    }
}
