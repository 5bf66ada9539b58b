// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {Jobs} from "../src/Jobs.sol";
import {Registry} from "../src/Registry.sol";
import "../src/Types.sol";
import {Players} from "./Players.sol";

contract InvariantsTest is Players {
    struct Target {
        address addr;
        bytes4[] selectors;
    }

    address[] private parties;

    function setUp() external {
        _deploy();
        _hireWorkers();
        parties = workers;
        parties.push(VALIDATOR);
        for (uint256 i = 0; i < judges.length; ++i) {
            parties.push(judges[i]);
        }
        for (uint256 i = 0; i < parties.length; ++i) {
            paidIn[parties[i]] = STAKE;
        }
        parties.push(CLIENT);
    }

    /// @dev The fuzzer favours a few values, so the clock and the step count are mixed in.
    function play(uint256 seed) external {
        vm.warp(vm.getBlockTimestamp() + 1);
        _play(uint256(keccak256(abi.encode(seed, vm.getBlockTimestamp()))));
    }

    /// @dev Every state has an exit whoever vanishes: after any run, a stranger frees every wei.
    function afterInvariant() external {
        for (uint256 job = 1; job <= jobs.jobCount(); ++job) {
            _passDeadline(job);
            if (jobs.summary(job).status < Status.Ended) jobs.windUp(job);
            vm.warp(vm.getBlockTimestamp() + jobs.terms(job).hearingTimeout + 1);
            for (uint32 id = 1; id <= jobs.summary(job).appealCount; ++id) {
                if (jobs.hearing(job, id).open) jobs.resolve(job, id);
            }
            _passDeadline(job);
            if (jobs.summary(job).status == Status.Ended) jobs.settle(job);
        }
        for (uint256 i = 0; i < parties.length; ++i) {
            uint128 stake = registry.account(parties[i]).stake;
            vm.prank(parties[i]);
            registry.unstake(stake);
            if (registry.account(parties[i]).balance == 0) continue;
            vm.prank(parties[i]);
            registry.withdraw(payable(parties[i]));
        }
        vm.assertEq(address(jobs).balance + address(registry).balance, 0, "ether left behind");
    }

    /// @dev Invariants say nothing of states that the players never reach.
    function test_ThePlayersReachRetriesSlashesAndEveryRuling() external {
        for (uint256 seed = 0; seed < 1500; ++seed) {
            _play(seed);
        }
        (uint256 completed, uint256 convicted) = (0, 0);
        for (uint256 job = 1; job <= jobs.jobCount(); ++job) {
            Jobs.Summary memory found = jobs.summary(job);
            if (found.status != Status.Settled) continue;
            if (found.roundsDone == jobs.terms(job).rounds) ++completed;
            if (found.validatorConvicted) ++convicted;
        }
        require(completed != 0, "no job was completed");
        require(convicted != 0, "no validator was slashed");
        require(retries != 0, "no round was retried");
        for (uint8 ruling = 0; ruling <= uint8(Ruling.Dismissed); ++ruling) {
            require(deciding[Ruling(ruling)] != 0, "a ruling was never reached");
        }
        invariant_TheBooksHold();
    }

    /// @dev One campaign checks them all: forge would run a separate one for each.
    function invariant_TheBooksHold() public view {
        uint256 count = parties.length;
        uint256[] memory owed = new uint256[](count);
        uint256[] memory bonded = new uint256[](count);
        uint256[] memory slashed = new uint256[](count);
        uint256 escrow = 0;
        for (uint256 job = 1; job <= jobs.jobCount(); ++job) {
            Jobs.Summary memory found = jobs.summary(job);
            if (found.status == Status.Settled) {
                _settledAfterItsWindow(job, found);
                _addPayouts(job, found, owed, slashed);
            } else {
                _wagesStayCovered(job, found);
                _addBonds(job, found, bonded);
                escrow += found.budget + found.openAppeals * jobs.terms(job).appealBond;
            }
        }
        vm.assertEq(address(jobs).balance, escrow, "escrow");
        _eachHoldsWhatIsTheirs(owed, bonded, slashed);
    }

    function targetContracts() external view returns (address[] memory targets) {
        targets = new address[](1);
        targets[0] = address(this);
    }

    function targetSelectors() external view returns (Target[] memory targets) {
        targets = new Target[](1);
        targets[0] = Target(address(this), new bytes4[](1));
        targets[0].selectors[0] = this.play.selector;
    }

    /// @dev Money is conserved, nobody withdraws what is not theirs, and every bond stays locked.
    function _eachHoldsWhatIsTheirs(
        uint256[] memory owed,
        uint256[] memory bonded,
        uint256[] memory slashed
    ) private view {
        (uint256 held, uint256 gone) = (0, 0);
        for (uint256 i = 0; i < parties.length; ++i) {
            address party = parties[i];
            Registry.Account memory account = registry.account(party);
            uint256 has = uint256(account.stake) + account.balance;
            uint256 lost = slashed[i] + appealBondsGone[party];
            vm.assertEq(has + paidOut[party] + lost, paidIn[party] + owed[i], "a party's money");
            vm.assertEq(account.locked, bonded[i], "locked stake");
            vm.assertLe(account.locked, account.stake, "stake behind the bonds");
            held += has;
            gone += lost;
        }
        vm.assertEq(address(registry).balance, held, "the registry's ether");
        for (uint256 job = 1; job <= jobs.jobCount(); ++job) {
            gone -= jobs.summary(job).openAppeals * jobs.terms(job).appealBond;
        }
        vm.assertEq(registry.BURN_ADDRESS().balance, gone, "burnt ether");
    }

    function _settledAfterItsWindow(uint256 job, Jobs.Summary memory found) private view {
        if (found.panel.length == 0 || closed[job].length == 0) return;
        require(windowEnd[job] != 0, "settled with no appeal window");
        require(vm.getBlockTimestamp() > windowEnd[job], "settled inside the appeal window");
        vm.assertEq(found.openAppeals, 0, "appeals open at settlement");
    }

    function _wagesStayCovered(uint256 job, Jobs.Summary memory found) private view {
        Terms memory terms = jobs.terms(job);
        uint256 claims = found.reserve + restorable[job] + found.roundsDone * terms.validatorFee;
        if (found.status != Status.Ended) {
            claims += (terms.rounds - found.roundsDone) * _roundCost(terms);
        }
        for (uint256 i = 0; i < parties.length; ++i) {
            claims += jobs.seat(job, parties[i]).earned;
        }
        vm.assertEq(claims, found.budget, "claims on the budget");
    }

    function _addBonds(uint256 job, Jobs.Summary memory found, uint256[] memory bonded)
        private
        view
    {
        Terms memory terms = jobs.terms(job);
        if (found.status != Status.Posted) bonded[WORKERS] += terms.validatorBond;
        for (uint256 i = 0; i < WORKERS; ++i) {
            Seat memory seat = jobs.seat(job, parties[i]);
            bool bound = seat.standing == Standing.Seated || seat.committedIn != 0 || seat.accused;
            if (bound) bonded[i] += terms.bond;
        }
    }

    function _addPayouts(
        uint256 job,
        Jobs.Summary memory found,
        uint256[] memory owed,
        uint256[] memory slashed
    ) private view {
        Terms memory terms = jobs.terms(job);
        uint256 paid = found.feesForfeited ? 0 : found.roundsDone * terms.validatorFee;
        owed[WORKERS] += paid;
        if (found.validatorConvicted) slashed[WORKERS] += terms.validatorBond;
        for (uint256 i = 0; i < parties.length; ++i) {
            Seat memory seat = jobs.seat(job, parties[i]);
            if (seat.accused || seat.convicted || seat.equivocated) {
                slashed[i] += terms.bond;
            } else {
                owed[i] += seat.earned;
                paid += seat.earned;
            }
        }
        owed[parties.length - 1] += found.budget - paid;
    }
}
