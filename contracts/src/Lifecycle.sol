// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "./Errors.sol";
import "./Events.sol";
import {Registry} from "./Registry.sol";
import {Rules} from "./Rules.sol";
import "./Types.sol";

/// @title How a job starts, ends and is settled
/// @dev Until settlement, budget = reserve + earned wages and fees + wages that an appeal could
/// restore + `roundCost` for each round still to run.
library Lifecycle {
    using Rules for Job;
    using Rules for Seat;

    /// @dev The caller has set the job's id and registry.
    // A library cannot say `payable`; it sees the value that was sent to `Jobs.post`.
    // slither-disable-next-line msg-value-in-nonpayable
    function post(
        Job storage job,
        Terms calldata terms,
        address[] calldata panel,
        address[] calldata allow,
        bytes memory notice
    ) external {
        _checkRanges(terms, panel.length);
        _checkRange("allow", allow.length, 0, MAX_ALLOW);
        _checkRange("budget", msg.value, 0, type(uint96).max);
        Rules.requireWithin(notice.length, MAX_NOTICE_BYTES);

        job.client = msg.sender;
        job.terms = terms;
        job.model = terms.model;
        job.deadline = Rules.fromNow(terms.hireTimeout);
        _fund(job, msg.value);
        _seatPanel(job, panel);
        job.restricted = allow.length != 0;
        for (uint256 i = 0; i < allow.length; ++i) {
            job.allowed[allow[i]] = true;
        }
        emit JobPosted(job.id, msg.sender, msg.value, job.deadline, terms, panel, allow, notice);
    }

    function accept(Job storage job) external {
        job.requireValidator();
        job.requireStatus(Status.Posted);
        job.status = Status.Hiring;
        job.validatorBonded = true;
        job.deadline = Rules.fromNow(job.terms.hireTimeout);
        emit JobAccepted(job.id, job.deadline);
        job.registry.lock(msg.sender, job.terms.validatorBond);
    }

    function decline(Job storage job, string calldata reason) external {
        job.requireValidator();
        job.requireStatus(Status.Posted);
        end(job, EndReason.Declined, reason, 0);
    }

    function abandon(Job storage job, string calldata reason) external {
        job.requireValidator();
        job.requireRunning();
        end(job, EndReason.Abandoned, reason, 0);
    }

    function cancel(Job storage job) external {
        require(msg.sender == job.client, NotClient(job.client));
        job.requireRunning();
        end(job, EndReason.Cancelled, "", 0);
    }

    function windUp(Job storage job) external {
        job.requireRunning();
        require(Rules.hasPassed(job.deadline), TooEarly(job.deadline));
        end(job, EndReason.Expired, "", 0);
    }

    function settle(Job storage job) external {
        job.requireStatus(Status.Ended);
        require(Rules.hasPassed(job.deadline), TooEarly(job.deadline));
        require(job.openAppeals == 0, AppealsOpen(job.openAppeals));
        _settle(job);
    }

    /// @dev For the other libraries too; `Jobs` does not expose it. The job must be running.
    /// @param owed Wages of the unfinished round that the reserve has not paid for.
    function end(Job storage job, EndReason reason, string memory note, uint256 owed) public {
        Rules.requireWithin(bytes(note).length, MAX_TEXT_BYTES);
        uint256 unspent = (job.terms.rounds - job.roundsDone) * job.roundCost();
        if (job.openPipelines != 0) owed += _payUnclosedRound(job);
        job.reserve = uint96(job.reserve + unspent - owed);
        job.openPipelines = 0;
        job.status = Status.Ended;
        job.deadline = Rules.fromNow(job.appealable ? job.terms.appealWindow : 0);
        emit JobEnded(job.id, reason, note, job.deadline, job.reserve);
        if (!job.appealable) _settle(job);
    }

    /// @dev So that taking the work and walking away gains a client nothing.
    function _payUnclosedRound(Job storage job) private returns (uint256 total) {
        uint256 count = job.members.length;
        for (uint256 i = 0; i < count; ++i) {
            address member = job.members[i];
            Seat storage seat = job.seats[member];
            if (seat.committedIn != job.serial || seat.equivocated) continue;
            uint96 wage = job.wageRoundedDown(seat);
            seat.earned += wage;
            total += wage;
            emit WagePaid(job.id, member, wage);
        }
    }

    function _settle(Job storage job) private {
        job.status = Status.Settled;
        Payout[] memory payouts = _payouts(job);
        uint256 refund = job.budget;
        for (uint256 i = 0; i < payouts.length; ++i) {
            refund -= payouts[i].amount;
        }
        emit JobSettled(job.id, payouts, refund);
        // The registry is this deployment's own, and the amount is this job's own escrow.
        // slither-disable-next-line arbitrary-send-eth
        job.registry.settle{value: job.budget}(payouts, job.client);
    }

    function _fund(Job storage job, uint256 budget) private {
        uint256 needed = job.terms.rounds * job.roundCost();
        require(budget >= needed, BudgetTooSmall(budget, needed));
        job.budget = uint96(budget);
        job.reserve = uint96(budget - needed);
    }

    function _seatPanel(Job storage job, address[] calldata panel) private {
        _requireAdmitted(job.registry, job.terms.validator);
        for (uint256 i = 0; i < panel.length; ++i) {
            address member = panel[i];
            bool party = member == job.client || member == job.terms.validator;
            require(!party && job.panelIndex(member) == i, BadPanel(member));
            _requireAdmitted(job.registry, member);
            job.panel.push(member);
        }
    }

    /// @dev The validator, then the panel, then the seats.
    function _payouts(Job storage job) private view returns (Payout[] memory payouts) {
        uint256 panelSize = job.panel.length;
        uint256 seatCount = job.members.length;
        payouts = new Payout[](1 + panelSize + seatCount);
        payouts[0] = Payout({
            account: job.terms.validator,
            amount: job.feesForfeited ? 0 : job.roundsDone * job.terms.validatorFee,
            bond: job.validatorBonded ? job.terms.validatorBond : 0,
            slashed: job.validatorConvicted
        });
        for (uint256 i = 0; i < panelSize; ++i) {
            address member = job.panel[i];
            payouts[1 + i] = Payout(member, job.seats[member].earned, 0, false);
        }
        uint96 bond = job.terms.bond;
        for (uint256 i = 0; i < seatCount; ++i) {
            address member = job.members[i];
            Seat storage seat = job.seats[member];
            bool guilty = seat.isGuilty();
            payouts[1 + panelSize + i] = Payout(member, guilty ? 0 : seat.earned, bond, guilty);
        }
    }

    function _requireAdmitted(Registry registry, address node) private view {
        // The registry is this deployment's own, and a panel has at most seven members.
        // slither-disable-next-line calls-loop
        Registry.Account memory account = registry.account(node);
        require(account.admitted && account.role == Role.Validator, NotAdmitted(node));
    }

    function _checkRanges(Terms calldata terms, uint256 panelSize) private pure {
        _checkRange("panel", panelSize, 0, MAX_PANEL);
        // So that the count of all attempts fits in 32 bits.
        _checkRange("rounds", terms.rounds, 1, type(uint24).max);
        _checkRange("pipelines", terms.pipelines, 1, MAX_PIPELINES);
        _checkRange("max_trainers", terms.maxTrainers, 1, MAX_TRAINERS);
        _checkRange("server_share_bps", terms.serverShareBps, 0, BPS);
        _checkRange("max_attempts", terms.maxAttempts, 1, type(uint8).max);
        _checkRange("hire_timeout", terms.hireTimeout, 1, MAX_TIMEOUT);
        _checkRange("round_timeout", terms.roundTimeout, 1, MAX_TIMEOUT);
        _checkRange("judge_timeout", terms.judgeTimeout, 1, MAX_TIMEOUT);
        _checkRange("challenge_timeout", terms.challengeTimeout, 1, MAX_TIMEOUT);
        uint256 least = panelSize == 0 ? 0 : 1;
        _checkRange("appeal_window", terms.appealWindow, least, MAX_TIMEOUT);
        _checkRange("hearing_timeout", terms.hearingTimeout, least, MAX_TIMEOUT);
    }

    function _checkRange(string memory term, uint256 value, uint256 least, uint256 most)
        private
        pure
    {
        require(least <= value && value <= most, TermOutOfRange(term, value, least, most));
    }
}
