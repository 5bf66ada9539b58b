// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "../src/Events.sol";
import {Jobs} from "../src/Jobs.sol";
import {Registry} from "../src/Registry.sol";
import "../src/Types.sol";
import {Harness, Vm, vm} from "./Harness.sol";

/// @dev Keeps its own accounts from the events, holds the contracts to them, and counts which
/// paths were taken.
abstract contract Books is Harness {
    struct Tally {
        uint32 serial;
        uint32 round;
        uint8 attempt;
        bool takenOver;
        bool finishing;
        bool settled;
        bool auditsPending;
        uint256 windowEnd;
        int256 bill; // Wages and fees, less what convicts' bonds pay.
        int256 auditedBill;
        address liable;
        int256 limit;
        mapping(uint256 round => mapping(uint256 attempt => int256)) billBefore;
        mapping(address seat => bool) paysForRollback;
        mapping(address seat => uint32 serial) paidThrough;
        mapping(uint32 serial => uint256) cost;
    }

    mapping(string path => uint256) public reached;
    mapping(EndReason reason => uint256) public endings;

    address[] internal parties;
    /// @dev What each should have in its wallet, stake and balance together.
    mapping(address party => uint256) internal worth;
    mapping(uint256 job => Tally) internal tallies;
    uint256 private burnt;

    /// @dev Money is conserved, each holds what is its own, and every lock has its reason.
    function checkBooks() external view {
        uint256[] memory bonded = new uint256[](parties.length);
        uint256[] memory hearings = new uint256[](parties.length);
        uint256 escrow = 0;
        for (uint256 job = 1; job <= jobs.jobCount(); ++job) {
            if (!tallies[job].settled) escrow += _addLocks(job, bonded, hearings);
        }
        vm.assertEq(registry.account(address(jobs)).balance, escrow, "escrow");
        vm.assertEq(_holdings(address(jobs)), 0, "money outside the registry");

        (uint256 held, uint256 panelBondsLost) = (escrow, 0);
        for (uint256 i = 0; i < parties.length; ++i) {
            address party = parties[i];
            Registry.Account memory account = registry.account(party);
            uint256 has = uint256(account.stake) + account.balance;
            held += has;
            uint256 lost = worth[party] - has - _holdings(party) - (party == CLIENT ? escrow : 0);
            // No event names the owner of a panel bond that is burnt.
            vm.assertEq(account.role == Role.Validator ? lost % PANEL_BOND : lost, 0, "its money");
            panelBondsLost += lost;
            vm.assertLe(account.locked, account.stake, "stake behind the bonds");
            vm.assertEq(account.locked, registry.bonds(party, address(jobs)), "whose locks");
            _checkPanelBond(party, account.locked - bonded[i], hearings[i]);
        }
        vm.assertEq(registry.burnt(), burnt + panelBondsLost, "burnt");
        vm.assertEq(_holdings(address(registry)), held + registry.burnt(), "the registry's money");
    }

    function _enter(Vm.Log memory log) internal {
        if (log.emitter != address(jobs)) return;
        (bytes32 kind, uint256 job) = (log.topics[0], uint256(log.topics[1]));
        require(!tallies[job].settled, "an event of a settled job");
        if (kind == RoundOpened.selector) _opened(job, log.data);
        else if (kind == RoundClosed.selector) _closed(job, log.data);
        else if (kind == LateWorkClosed.selector) _closedLate(job, log.data);
        else if (kind == AttemptDropped.selector) _dropped(job, log.data, "dropped attempt paid");
        else if (kind == LateWorkDropped.selector) _dropped(job, log.data, "dropped late work paid");
        else if (kind == JobFinishing.selector) _finishing(job);
        else if (kind == AppealResolved.selector) _resolved(job, log.data);
        else if (kind == PanelPaid.selector) _panelPaid(log.data);
        else if (kind == JobEnded.selector) _ended(job, log.data);
        else if (kind == JobSettled.selector) _settled(job, log.data);
        else if (kind == TakenOver.selector) _note(tallies[job].takenOver = true, "takeover");
        else if (kind == Resigned.selector) ++reached["resignation"];
        else if (kind == BondReleased.selector) ++reached["release"];
        else if (kind == Equivocated.selector) ++reached["equivocation"];
        else if (kind == DeadlineExtended.selector) ++reached["extension"];
    }

    function _note(bool happened, string memory path) internal {
        if (happened) ++reached[path];
    }

    function _opened(uint256 job, bytes memory data) private {
        (, Opening memory opening) = abi.decode(data, (uint32, Opening));
        Tally storage tally = tallies[job];
        require(!tally.finishing, "a round opened after the last");
        ++tally.serial;
        (tally.round, tally.attempt) = (opening.round, opening.attempt);
    }

    function _closed(uint256 job, bytes memory data) private {
        (, Outcome memory outcome, Judgement[] memory judgements, Closing memory closing) =
            abi.decode(data, (uint32, Outcome, Judgement[], Closing));
        Tally storage tally = tallies[job];
        Terms memory terms = jobs.terms(job);
        tally.billBefore[tally.round][tally.attempt] = tally.bill;
        if (!tally.auditsPending) tally.auditedBill = tally.bill;
        _note(tally.auditsPending && outcome.audited, "audits finished later");
        tally.auditsPending = !outcome.audited;

        uint256 paid = 0;
        for (uint256 i = 0; i < judgements.length; ++i) {
            paid += closing.wages[i];
            if (closing.wages[i] == 0) continue;
            _enterWage(job, judgements[i].seat, closing.wages[i]);
            _note(terms.meteredBps != 0 && judgements[i].usageBps < BPS, "metered wage");
        }
        if (closing.feesEarned) paid += terms.validatorFee;
        if (closing.feesEarned && !tally.takenOver) paid += terms.standbyFee;
        tally.cost[tally.serial] = paid;
        vm.assertLe(paid, _roundCost(terms), "the cost of an attempt");
        tally.bill += int256(paid) - int256(uint256(closing.credit));
        if (closing.credit != 0) tally.paysForRollback[outcome.forger] = true;
        _note(closing.credit != 0, "rollback");
        _note(!outcome.advance && closing.ending == EndReason.None, "retry");
        _note(tally.takenOver, "close by the standby");
    }

    function _closedLate(uint256 job, bytes memory data) private {
        (,,, Judgement[] memory judgements, uint96[] memory wages,) =
            abi.decode(data, (uint32, bytes32, bytes32, Judgement[], uint96[], uint96));
        Tally storage tally = tallies[job];
        for (uint256 i = 0; i < judgements.length; ++i) {
            _note(judgements[i].verdict == Verdict.Fraud, "late fraud");
            if (wages[i] == 0) continue;
            require(judgements[i].verdict == Verdict.Late, "late work was paid as if in time");
            uint32 serial = _enterWage(job, judgements[i].seat, wages[i]);
            _note(serial != tally.serial, "late wage, rounds later");
            tally.bill += int256(uint256(wages[i]));
            tally.cost[serial] += wages[i];
            vm.assertLe(tally.cost[serial], _roundCost(jobs.terms(job)), "an attempt, all told");
        }
    }

    /// @return serial That of the attempt which the wage is for.
    function _enterWage(uint256 job, address node, uint256 wage) private returns (uint32 serial) {
        Party memory seat = jobs.party(job, node);
        serial = seat.committedIn;
        require(serial > tallies[job].paidThrough[node], "a seat was paid twice for an attempt");
        tallies[job].paidThrough[node] = serial;
        vm.assertLe(wage, (uint256(seat.ask) * seat.shareBps) / BPS, "a wage");
    }

    function _dropped(uint256 job, bytes memory data, string memory path) private {
        (, address[] memory seats, uint96[] memory amounts) =
            abi.decode(data, (uint32, address[], uint96[]));
        for (uint256 i = 0; i < seats.length; ++i) {
            worth[tallies[job].takenOver ? STANDBY : VALIDATOR] -= amounts[i];
            worth[seats[i]] += amounts[i];
            if (amounts[i] != 0) _enterWage(job, seats[i], amounts[i]);
            _note(amounts[i] != 0, path);
        }
    }

    function _resolved(uint256 job, bytes memory data) private {
        (, uint32 id, Remedy memory remedy) = abi.decode(data, (uint32, uint32, Remedy));
        Tally storage tally = tallies[job];
        Appeal memory appeal = jobs.hearing(job, id);
        Decision memory decision = appeal.decision;
        _note(remedy.wageRestored != 0, "wage restored"); // It adds nothing to the client's bill.
        if (appeal.byClient && remedy.validatorConvicted) {
            _limit(tally, remedy.loser, tally.billBefore[decision.round][decision.attempt]);
        }
        if (remedy.loser == address(0)) _spendAppealBond(job, appeal, remedy.ruling);
        else require(remedy.ruling != Ruling.Upheld, "an upheld decision had a loser");

        string[4] memory rulings = ["upheld", "restored", "overturned", "dismissed"];
        ++reached[
            string.concat(appeal.byClient ? "client " : "seat ", rulings[uint8(remedy.ruling)])
        ];
        ++reached[appeal.draws == 0 ? "named panel" : appeal.draws == 1 ? "drawn panel" : "redraw"];
        _note(decision.round == 0 && remedy.validatorConvicted, "model withheld");
        _note(decision.round == 0 && !remedy.validatorConvicted, "model delivered");
        bool acquitted = tally.paysForRollback[decision.subject] && !remedy.subjectGuilty;
        _note(acquitted, "acquittal after a rollback");
    }

    /// @dev `_panelPaid` follows, and takes the fees out of what is entered as burnt here.
    function _spendAppealBond(uint256 job, Appeal memory appeal, Ruling ruling) private {
        uint256 voters = appeal.ballotsOpened;
        Terms memory terms = jobs.terms(job);
        uint256 lost = terms.appealBond;
        if (ruling != Ruling.Upheld) {
            uint256 agreed = 0;
            for (uint256 i = 0; i < appeal.panel.length; ++i) {
                if (appeal.ballots[i].opened && appeal.ballots[i].ruling == ruling) ++agreed;
            }
            uint256 size = appeal.draws == 0 ? appeal.panel.length : DRAWN_PANEL;
            lost = (2 * agreed > size ? agreed : voters) * terms.panelFee;
        }
        worth[appeal.byClient ? CLIENT : appeal.decision.subject] -= lost;
        burnt += lost;
    }

    function _panelPaid(bytes memory data) private {
        (, address payer, address[] memory members, uint96 fee) =
            abi.decode(data, (uint32, address, address[], uint96));
        for (uint256 i = 0; i < members.length; ++i) {
            worth[members[i]] += fee;
            if (payer == address(0)) burnt -= fee;
            else worth[payer] -= fee;
        }
    }

    function _finishing(uint256 job) private {
        require(!tallies[job].finishing, "an end was put off twice");
        _note(tallies[job].finishing = true, "end put off for late work");
    }

    function _ended(uint256 job, bytes memory data) private {
        (, EndReason reason,,,) = abi.decode(data, (uint32, EndReason, string, uint40, uint96));
        Tally storage tally = tallies[job];
        tally.windowEnd = vm.getBlockTimestamp() + jobs.terms(job).appealWindow;
        if (tally.auditsPending) _limit(tally, jobs.summary(job).validator, tally.auditedBill);
        _note(tally.auditsPending, "end with audits pending");
        ++endings[reason];
        for (uint8 pipeline = 0; pipeline < jobs.terms(job).pipelines; ++pipeline) {
            vm.assertEq(jobs.lateWork(job, pipeline).serial, 0, "late work after the end");
        }
    }

    function _settled(uint256 job, bytes memory data) private {
        (, Payout[] memory payouts, uint256 refund) = abi.decode(data, (uint32, Payout[], uint256));
        (uint256 cost, uint256 compensation, uint256 slashed) = (0, 0, 0);
        for (uint256 i = 0; i < payouts.length; ++i) {
            Payout memory line = payouts[i];
            cost += line.amount;
            compensation += line.compensation;
            slashed += line.slashed;
            worth[line.account] += uint256(line.amount) + line.compensation;
            worth[line.account] -= line.slashed;
            bool validator = line.account == VALIDATOR || line.account == STANDBY;
            require(line.slashed == 0 || line.guilty || validator, "an innocent seat was slashed");
        }
        worth[CLIENT] -= cost;
        burnt += slashed - compensation;
        vm.assertEq(cost + refund, jobs.summary(job).budget, "payouts and refund");
        vm.assertLe(cost + compensation, jobs.terms(job).validatorBond, "what the bond covers");
        _checkLimit(job, cost);
        _checkWindow(job);
        tallies[job].settled = true;
        _note(compensation != 0, "wages paid by a bond");
    }

    function _limit(Tally storage tally, address validator, int256 limit) private {
        if (limit < 0) limit = 0;
        if (tally.liable != address(0) && limit >= tally.limit) return;
        (tally.liable, tally.limit) = (validator, limit);
    }

    /// @dev The client pays for no attempt that was not audited, or that follows one which fell.
    /// A validator that was replaced may have lost a part of its bond before the standby went on.
    function _checkLimit(uint256 job, uint256 cost) private view {
        Tally storage tally = tallies[job];
        if (tally.liable == address(0)) {
            return vm.assertLe(cost, tally.bill < 0 ? 0 : uint256(tally.bill), "the client's bill");
        }
        uint256 gone = jobs.terms(job).validatorBond - jobs.party(job, tally.liable).bond;
        bool replaced = tally.liable != jobs.summary(job).validator;
        vm.assertLe(cost, uint256(tally.limit) + (replaced ? gone : 0), "the client's limit");
    }

    function _checkWindow(uint256 job) private view {
        Jobs.Summary memory found = jobs.summary(job);
        vm.assertEq(found.openAppeals, 0, "appeals open at settlement");
        bool hasPanel = found.panel.length != 0 || jobs.terms(job).panelPool != 0;
        if (!hasPanel || found.awarded == 0) return;
        require(vm.getBlockTimestamp() > tallies[job].windowEnd, "settled inside the window");
    }

    function _checkPanelBond(address party, uint256 locked, uint256 hearings) private view {
        (,,, address[] memory listed) = jobs.settings();
        uint256 due = 0;
        for (uint256 i = 0; i < listed.length; ++i) {
            if (listed[i] == party) due = PANEL_BOND;
        }
        // A member that has left keeps its bond locked for its hearings, unless one burnt it.
        if (hearings != 0 && locked != 0) due = PANEL_BOND;
        vm.assertEq(locked, due, "locked stake");
    }

    function _addLocks(uint256 job, uint256[] memory bonded, uint256[] memory hearings)
        private
        view
        returns (uint256 escrow)
    {
        Jobs.Summary memory found = jobs.summary(job);
        escrow = found.budget;
        vm.assertLe(found.awarded, found.budget + found.credit, "claims on the budget");
        for (uint256 i = 0; i < parties.length; ++i) {
            Party memory party = jobs.party(job, parties[i]);
            bonded[i] += uint256(party.bond) + party.appealBond;
        }
        for (uint32 id = 1; found.openAppeals != 0 && id <= found.appealCount; ++id) {
            Appeal memory appeal = jobs.hearing(job, id);
            if (!appeal.open) continue;
            if (appeal.byClient) escrow += jobs.terms(job).appealBond;
            else bonded[_indexOf(appeal.decision.subject)] += jobs.terms(job).appealBond;
            for (uint256 i = 0; appeal.draws != 0 && i < appeal.panel.length; ++i) {
                ++hearings[_indexOf(appeal.panel[i])];
            }
        }
    }

    function _indexOf(address party) private view returns (uint256 index) {
        while (parties[index] != party) ++index;
    }
}
