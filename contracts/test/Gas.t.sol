// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "../src/Errors.sol";
import "../src/Types.sol";
import {Harness, vm} from "./Harness.sol";

/// @dev No loop is unbounded: the largest job that the limits allow still fits in a transaction.
/// `forge test -vv` prints the figures. Each call is its own transaction, with cold storage.
/// forge-config: default.isolate = true
contract GasTest is Harness {
    /// @dev EIP-7825's limit, less the quarter that a sender adds to its estimate.
    uint256 private constant MOST_GAS = (uint256(2 ** 24 - 25_000) * 4) / 5;
    /// @dev Twice the attempts whose verdicts share a slot.
    uint32 private constant ROUNDS = 16;

    event log_named_uint(string key, uint256 val);

    function setUp() external {
        _deploy(address(0));
    }

    function test_TheLargestRoundClosesAndSettles() external {
        uint256 job = _largestSealedRound(0);
        _close(job, _judgements(job, Verdict.Accepted));
        _measure("close 256 seats");
        _passDeadline(job);
        jobs.settle(job);
        _measure("settle and pay 256 seats");
    }

    function test_TheLargestRoundCanBeConvictedWhole() external {
        uint256 job = _largestSealedRound(MAX_PANEL);
        _close(job, _judgements(job, Verdict.Fraud));
        _measure("convict 256 seats, with a panel");
        _passDeadline(job);
        jobs.settle(job);
        _measure("settle and slash 256 seats");
    }

    function test_TheLargestJobThatIsSettledAtOnceCanBeConvictedWhole() external {
        uint256 job = _post(_terms(1, uint8(MAX_SEATS_SETTLED_AT_ONCE / 4)), 0, 0);
        _fill(job, 3);
        _playRound(job, Verdict.Fraud);
        _measure("convict and settle 64 seats");
        require(jobs.summary(job).status == Status.Settled, "not settled");
    }

    function test_TheLargestRoundCanBeWoundUp() external {
        uint256 job = _largestSealedRound(0);
        _passDeadline(job);
        jobs.windUp(job);
        _measure("wind up and pay 256 seats");
    }

    function test_TheLargestRoundCanBeWoundUpAfterEveryChallengeIsMissed() external {
        uint256 job = _largestSealedRound(0);
        address[] memory members = jobs.summary(job).members;
        for (uint256 i = 0; i < members.length; ++i) {
            if (jobs.party(job, members[i]).role == Role.Server) continue;
            vm.prank(VALIDATOR);
            jobs.challenge(job, members[i], "");
        }
        _passDeadline(job);
        jobs.windUp(job);
        _measure("wind up 256 seats, and convict the trainers");
    }

    function test_TheMostLateWorkCanBeLeftBehindAndWoundUp() external {
        Terms memory terms = _largestTerms(1);
        (terms.quorum, terms.lateShareBps) = (1, 5_000);
        uint256 job = _post(terms, 0, 0);
        _fill(job, 3);
        _commitAll(job);
        _leaveBehind(job, type(uint64).max - 1);
        _measure("leave 63 pipelines behind");
        _passDeadline(job);
        jobs.windUp(job);
        _measure("wind up and pay 252 late seats");
    }

    function test_APanelIsDrawnFromTheLongestListAndEndsTheLargestJob() external {
        for (uint256 i = 0; i < MAX_VOLUNTEERS; ++i) {
            address node = i < judges.length ? judges[i] : _newNode(Role.Validator);
            vm.prank(node);
            jobs.volunteer(_pools(MAX_POOLS));
        }
        vm.expectPartialRevert(TooManyVolunteers.selector);
        vm.prank(STANDBY);
        jobs.volunteer(_pools(1));

        Terms memory terms = _largestTerms(2);
        terms.panelPool = POOL;
        Posting memory posting = _posting(terms, 0, 0);
        (posting.allow, posting.notice) = (new address[](MAX_ALLOW), new bytes(MAX_NOTICE_BYTES));
        for (uint256 i = 0; i < MAX_ALLOW; ++i) {
            posting.allow[i] = vm.addr(1000 + i);
        }
        vm.prank(CLIENT);
        jobs.post{value: posting.budget}(posting);
        _measure("post with 256 allowed addresses and 128 volunteers");

        uint256 job = _post(terms, 0, 0);
        _fill(job, 3);
        _playRound(job, Verdict.Accepted);
        _commitAll(job);
        _nextBlock();
        vm.prank(CLIENT);
        jobs.appeal{value: terms.appealBond}(job, Decision(1, 1, address(0)), "");
        _nextBlock();
        jobs.resolve(job, 1);
        _measure("draw a panel from 128 volunteers");
        _overturn(job);
        _measure("a ruling that drops an attempt of 256 seats");
        require(jobs.summary(job).status == Status.Ended, "not ended");
    }

    function test_AFullJobSeatsNobodyMoreUntilOneThatNeverWorkedLeaves() external {
        uint256 job = _post(_largestTerms(1), 0, 0);
        _fill(job, 3);
        (address server, address[] memory trainers) = jobs.lineUp(job, 0);
        _dismiss(job, trainers[2]);
        address[] memory longer = new address[](4);
        (longer[0], longer[1]) = (trainers[0], trainers[1]);
        (longer[2], longer[3]) = (_applicant(job, Role.Trainer), _applicant(job, Role.Trainer));
        vm.expectPartialRevert(TooManySeats.selector);
        vm.prank(server);
        jobs.staff(job, _lineUp(0, longer));

        (, trainers) = jobs.lineUp(job, 1);
        _dismiss(job, trainers[0]);
        vm.prank(server);
        jobs.staff(job, _lineUp(0, longer));
        vm.assertEq(jobs.summary(job).members.length, MAX_SEATS, "members");
    }

    function test_TheGasOfAUsualRound() external {
        _meanRound("1 pipeline x 1 trainer", 1, 1);
        vm.assertLe(_meanRound("4 pipelines x 1 trainer", 4, 1), 85_000, "a seat");
        vm.assertLe(_meanRound("4 pipelines x 2 trainers", 4, 2), 85_000, "a seat");
        vm.assertLe(_meanRound("8 pipelines x 4 trainers", 8, 4), 85_000, "a seat");
    }

    /// @dev Over a whole job with a drawn panel and a standby, so every fresh slot is counted.
    function _meanRound(string memory name, uint8 pipelines, uint256 stages)
        private
        returns (uint256 gasPerSeat)
    {
        Terms memory terms = _terms(ROUNDS, pipelines);
        (terms.panelPool, terms.standby, terms.standbyFee) = (POOL, STANDBY, 211);
        uint256 job = _post(terms, 0, 0);
        _fill(job, stages);
        uint256 gas = 0;
        for (uint256 round = 0; round < ROUNDS; ++round) {
            gas += _roundGas(job, pipelines);
        }
        gasPerSeat = gas / (ROUNDS * pipelines * (stages + 1));
        emit log_named_uint(string.concat(name, ", gas a seat-round"), gasPerSeat);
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
        job = _post(_largestTerms(1), panelSize, 0);
        _fill(job, 3);
        vm.assertEq(jobs.summary(job).members.length, MAX_SEATS, "members");
        _commitAll(job);
    }

    function _overturn(uint256 job) private {
        address[] memory panel = jobs.hearing(job, 1).panel;
        for (uint256 i = 0; i < panel.length; ++i) {
            vm.prank(panel[i]);
            jobs.commitVote(job, 1, _ballot(panel[i], Ruling.Overturned));
        }
        for (uint256 i = 0; i < panel.length; ++i) {
            vm.prank(panel[i]);
            jobs.revealVote(job, 1, Ruling.Overturned, SECRET);
        }
    }

    function _dismiss(uint256 job, address node) private {
        address[] memory one = new address[](1);
        one[0] = node;
        vm.prank(VALIDATOR);
        jobs.dismiss(job, one, "");
    }

    function _measure(string memory name) private {
        uint256 gas = vm.lastCallGas().used;
        emit log_named_uint(name, gas);
        vm.assertLe(gas, MOST_GAS, name);
    }

    function _largestTerms(uint32 rounds) private pure returns (Terms memory) {
        return _terms(rounds, uint8(MAX_PIPELINES));
    }
}
