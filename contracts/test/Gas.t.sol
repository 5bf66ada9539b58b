// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "../src/Errors.sol";
import "../src/Types.sol";
import {Harness} from "./Harness.sol";

/// @dev No loop is unbounded: the largest job that the limits allow still fits in a transaction.
/// `forge test -vv` prints the figures. Each call is its own transaction, with cold storage.
/// forge-config: default.isolate = true
contract GasTest is Harness {
    uint256 private constant TRANSACTION_GAS_LIMIT = 2 ** 24; // EIP-7825

    event log_named_uint(string key, uint256 val);

    function setUp() external {
        _deploy();
    }

    function test_TheLargestRoundClosesAndSettlesInOneTransaction() external {
        uint256 job = _largestSealedRound(0);
        _close(job, _judgements(job, Verdict.Accepted));
        _measure("close and settle 256 seats");
        require(jobs.summary(job).status == Status.Settled, "not settled");
    }

    function test_TheLargestRoundCanBeConvictedWhole() external {
        uint256 job = _largestSealedRound(MAX_PANEL);
        _close(job, _judgements(job, Verdict.Fraud));
        _measure("convict 256 seats, with a panel");
        _passDeadline(job);
        jobs.settle(job);
        _measure("settle and slash 256 seats");
    }

    function test_TheLargestRoundCanBeWoundUp() external {
        uint256 job = _largestSealedRound(0);
        _passDeadline(job);
        jobs.windUp(job);
        _measure("wind up, pay and settle 256 seats");
    }

    function test_TheLongestAllowListCanBePosted() external {
        address[] memory allow = new address[](MAX_ALLOW);
        for (uint256 i = 0; i < allow.length; ++i) {
            allow[i] = vm.addr(1000 + i);
        }
        address[] memory panel = judges;
        vm.prank(CLIENT);
        jobs.post{value: 1 ether}(_terms(1, 1), panel, allow, new bytes(MAX_NOTICE_BYTES));
        _measure("post with 256 allowed addresses");
    }

    function test_AFullJobSeatsNobodyMoreUntilOneThatNeverWorkedLeaves() external {
        uint256 job = _post(_terms(1, 64), 0, 0);
        _fill(job, 3);
        (address server, address[] memory trainers) = jobs.lineUp(job, 0);
        address[] memory longer = new address[](4);
        (longer[0], longer[1], longer[2]) = (trainers[0], trainers[1], trainers[2]);
        longer[3] = _applicant(job, Role.Trainer);
        vm.expectPartialRevert(TooManySeats.selector);
        vm.prank(server);
        jobs.staff(job, _lineUp(0, longer));

        (, trainers) = jobs.lineUp(job, 1);
        vm.prank(VALIDATOR);
        jobs.dismiss(job, trainers, "");
        vm.prank(server);
        jobs.staff(job, _lineUp(0, longer));
        vm.assertEq(jobs.summary(job).members.length, MAX_SEATS - 2, "members");
    }

    function test_TheGasOfAUsualRound() external {
        _usualRound("a round of 1 pipeline x 1 trainer", 1, 1, 0);
        _usualRound("the same, with a panel", 1, 1, 3);
        vm.assertLe(_usualRound("a round of 4 pipelines x 1 trainer", 4, 1, 0), 100_000, "a seat");
        vm.assertLe(_usualRound("the same, with a panel", 4, 1, 3), 100_000, "a seat");
        vm.assertLe(_usualRound("a round of 8 pipelines x 4 trainers", 8, 4, 0), 100_000, "a seat");
        vm.assertLe(_usualRound("the same, with a panel", 8, 4, 3), 100_000, "a seat");
    }

    /// @dev The second round: the first also pays to fill empty storage.
    function _usualRound(string memory name, uint8 pipelines, uint256 stages, uint256 panelSize)
        private
        returns (uint256 gasPerSeat)
    {
        uint256 job = _post(_terms(3, pipelines), panelSize, 0);
        _fill(job, stages);
        _roundGas(job, pipelines);
        gasPerSeat = _roundGas(job, pipelines) / (pipelines * (stages + 1));
        emit log_named_uint(string.concat(name, ", gas a seat"), gasPerSeat);
    }

    function _roundGas(uint256 job, uint8 pipelines) private returns (uint256 gas) {
        _openAll(job);
        gas = vm.lastCallGas().used;
        for (uint8 pipeline = 0; pipeline < pipelines; ++pipeline) {
            _deliver(job, pipeline);
            gas += vm.lastCallGas().used;
        }
        _close(job, _judgements(job, Verdict.Accepted));
        gas += vm.lastCallGas().used;
    }

    function _largestSealedRound(uint256 panelSize) private returns (uint256 job) {
        job = _post(_terms(1, 64), panelSize, 0);
        _fill(job, 3);
        vm.assertEq(jobs.summary(job).members.length, MAX_SEATS, "members");
        _openAll(job);
        for (uint8 pipeline = 0; pipeline < 64; ++pipeline) {
            _deliver(job, pipeline);
        }
    }

    function _measure(string memory name) private {
        uint256 gas = vm.lastCallGas().used;
        emit log_named_uint(name, gas);
        vm.assertLe(gas, TRANSACTION_GAS_LIMIT, name);
    }
}
