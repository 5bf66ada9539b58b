// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "../src/Errors.sol";
import "../src/Types.sol";
import {Harness, vm} from "./Harness.sol";

/// @dev A service's windows, each closed, opened and committed to in one `multicall`.
/// forge-config: default.isolate = true
contract WindowsTest is Harness {
    uint32 private constant WINDOWS = 17;
    uint32 private constant INTERVAL = 48;
    uint256 private job;

    event log_named_uint(string key, uint256 val);

    /// @dev Pipelines 0 and 1 are in window 1, and pipeline 2 is staffed and in none.
    function setUp() external {
        _deploy(address(0));
        Terms memory terms = _terms(WINDOWS, 3);
        (terms.serversCommit, terms.meteredBps, terms.panelPool) = (true, 9_000, POOL);
        terms.roundInterval = INTERVAL;
        job = _post(terms, 0, 0);
        _fill(job, 1);
        _send(_turn(3));
    }

    function test_AWindowTurnsInOneTransactionAndTheNextIsSealed() external {
        uint256 gas = 0;
        for (uint32 closed = 1; closed < WINDOWS; ++closed) {
            vm.warp(vm.getBlockTimestamp() + INTERVAL);
            _send(_turn(3));
            gas += vm.lastCallGas().used;
            _requireOpen(closed + 1, 3);
        }
        emit log_named_uint("2 replicas x 1 trainer, gas a window", gas / (WINDOWS - 1));
        vm.assertEq(jobs.party(job, VALIDATOR).earned, 501 * (WINDOWS - 1), "fees");
    }

    function testFuzz_AWageIsForStandingByAndForUsage(uint16 usage) external {
        usage %= uint16(BPS + 1);
        Judgement[] memory judgements = _judgements(job, Verdict.Accepted);
        for (uint256 i = 0; i < judgements.length; ++i) {
            judgements[i].usageBps = usage;
        }
        _send(_turnWith(judgements, 3));
        uint256 ppm = 100_000 + 90 * uint256(usage);
        vm.assertEq(jobs.party(job, _trainer(0)).earned, (9_007 * ppm) / PPM, "the wage");
    }

    function testFuzz_NoValidatorClosesMoreThanAFewWindowsAheadOfTime(uint32 idle) external {
        vm.warp(vm.getBlockTimestamp() + idle);
        uint256 first = vm.getBlockTimestamp();
        for (uint256 closed = 0; closed < MAX_EARLY_CLOSES; ++closed) {
            _send(_turn(3));
            vm.warp(vm.getBlockTimestamp() + 1);
        }
        bytes[] memory calls = _turn(3);
        vm.warp(first + INTERVAL);
        vm.expectPartialRevert(TooEarly.selector);
        _send(calls);
        vm.warp(first + INTERVAL + 1);
        _send(calls);

        // Only the close that ends the job is free of the limit.
        vm.prank(VALIDATOR);
        jobs.abandon(job, "", false);
        (Outcome memory unaudited, Judgement[] memory all) =
            (_outcome(), _judgements(job, Verdict.Accepted));
        unaudited.audited = false;
        vm.expectPartialRevert(TooEarly.selector);
        vm.prank(VALIDATOR);
        jobs.closeRound(job, unaudited, all);
        _close(job, all);
        require(jobs.summary(job).status == Status.Ended, "not ended");
    }

    function test_NoIntervalKeepsAValidatorFromClosingInTime() external {
        Posting memory posting = _posting(jobs.terms(job), 0, 0);
        posting.terms.roundInterval = posting.terms.judgeTimeout + 1;
        vm.expectPartialRevert(TermOutOfRange.selector);
        vm.prank(CLIENT);
        jobs.post{value: posting.budget}(posting);

        (posting.terms.roundInterval, posting.terms.meteredBps) = (1, 0);
        vm.expectPartialRevert(TermOutOfRange.selector);
        vm.prank(CLIENT);
        jobs.post{value: posting.budget}(posting);
    }

    function test_ABadSignatureUndoesTheCloseToo() external {
        bytes[] memory calls = _turn(3);
        Scope memory scope = _scope(job);
        calls[2] = abi.encodeCall(jobs.commit, (job, 2, 1, _sign(scope, _trainer(0), 0, 0, "")));
        _requireRefused(calls, BadSignature.selector);
        vm.assertEq(jobs.party(job, _trainer(0)).earned, 0, "the wage");
    }

    function test_EachCallIsItsSendersOwn() external {
        bytes[] memory calls = _turn(3);
        vm.expectPartialRevert(NotValidator.selector);
        vm.prank(CLIENT);
        jobs.multicall(calls);

        bytes[] memory nested = new bytes[](1);
        nested[0] = abi.encodeCall(jobs.multicall, (calls));
        vm.expectPartialRevert(NotValidator.selector);
        jobs.multicall(nested);
    }

    function test_NoPaymentIsCountedTwiceOrTakenFromEscrow() external {
        Posting memory posting = _posting(_terms(1, 1), 0, 0);
        bytes[] memory calls = new bytes[](2);
        calls[0] = calls[1] = abi.encodeCall(jobs.post, (posting));
        bytes memory both = abi.encodeCall(jobs.multicall, (calls));
        vm.prank(CLIENT);
        (bool done,) = address(jobs).call{value: posting.budget}(both);
        require(!done, "it took ether");

        vm.deal(address(jobs), 2 * posting.budget);
        vm.expectPartialRevert(WrongAmount.selector);
        vm.prank(CLIENT);
        jobs.multicall(calls);
        vm.assertEq(jobs.jobCount(), job, "jobs");
    }

    function test_AnAppealCannotDrawItsPanelInItsOwnTransaction() external {
        address trainer = _trainer(0);
        _send(_turnWith(_convicting(trainer), 2));
        bytes[] memory calls = new bytes[](2);
        calls[0] = abi.encodeCall(jobs.appeal, (job, Decision(1, 1, trainer), ""));
        calls[1] = abi.encodeCall(jobs.resolve, (job, 1));
        vm.prank(trainer);
        jobs.multicall(calls);
        require(jobs.hearing(job, 1).open && jobs.hearing(job, 1).panel.length == 0, "drawn");
    }

    function test_ASeatThatResignsJustBeforeTheTurnCanStillBeConvicted() external {
        (bytes[] memory calls, address trainer) = (_turn(3), _trainer(0));
        vm.prank(trainer);
        jobs.resign(job);
        _requireRefused(calls, NotStaffed.selector);

        _send(_turnWith(_convicting(trainer), 2));
        _requireOpen(2, 2);
        require(jobs.party(job, trainer).accused, "not convicted");
    }

    function test_AJoinerThatResignsJustBeforeTheTurnIsLeftOut() external {
        (bytes[] memory calls, address trainer) = (_turn(7), _trainer(2));
        vm.prank(trainer);
        jobs.resign(job);
        _requireRefused(calls, NotStaffed.selector);
        _send(_turn(3));
        _requireOpen(2, 3);
    }

    function test_ASeatThatEquivocatesJustBeforeTheTurnIsConvictedByTheNextTry() external {
        (bytes[] memory calls, address trainer) = (_turn(3), _trainer(0));
        jobs.commit(job, 1, 1, _sign(_scope(job), trainer, 0, 0, "another"));
        _requireRefused(calls, VerdictNotAllowed.selector);
        _send(_turnWith(_convicting(trainer), 2));
        _requireOpen(2, 2);
    }

    function test_ACancelJustBeforeTheTurnStillPaysTheWindow() external {
        bytes[] memory calls = _turn(3);
        vm.prank(CLIENT);
        jobs.cancel(job);
        _requireRefused(calls, WrongStatus.selector);
        _close(job, _judgements(job, Verdict.Accepted));
        require(jobs.summary(job).status == Status.Ended, "not ended");
        vm.assertEq(jobs.party(job, _trainer(0)).earned, 9_007, "the wage");
    }

    function test_StaffingJustBeforeTheTurnCostsOneTry() external {
        bytes[] memory calls = _turn(3);
        (address server, address[] memory trainers) = jobs.lineUp(job, 2);
        vm.prank(trainers[0]);
        jobs.resign(job);
        trainers[0] = _applicant(job, Role.Trainer);
        vm.prank(server);
        jobs.staff(job, _lineUp(2, trainers));
        _requireRefused(calls, SeatsChanged.selector);
        _send(_turn(3));
        _requireOpen(2, 3);
    }

    function test_AStrangerCannotSpoilATurnEvenWithItsSignatures() external {
        bytes[] memory calls = _turn(3);
        (bool early,) = address(jobs).call(calls[2]);
        require(!early, "committed to a window that is not open");
        vm.expectPartialRevert(WrongStatus.selector);
        jobs.sealRound(job);
        vm.expectPartialRevert(TooEarly.selector);
        jobs.windUp(job);
        _applicant(job, Role.Trainer);

        _send(calls);
        (bool again,) = address(jobs).call(calls[2]);
        require(again && !jobs.party(job, _trainer(0)).defaulted, "a repeat is not harmless");
        _requireOpen(2, 3);
    }

    function test_AWindowThatIsNeverClosedIsPaidForStandingByFromTheValidatorsBond() external {
        address trainer = _trainer(0);
        _passDeadline(job);
        jobs.windUp(job);
        vm.assertEq(registry.account(trainer).balance, 900, "a tenth of the wage");
        vm.assertEq(registry.account(CLIENT).balance, jobs.summary(job).budget, "the refund");
    }

    function _send(bytes[] memory calls) private {
        vm.prank(VALIDATOR);
        jobs.multicall(calls);
    }

    function _requireRefused(bytes[] memory calls, bytes4 error) private {
        vm.expectPartialRevert(error);
        _send(calls);
        _requireOpen(1, 3);
    }

    function _requireOpen(uint32 window, uint64 pipelines) private view {
        require(jobs.summary(job).status == Status.Judging, "not sealed");
        vm.assertEq(jobs.summary(job).roundsDone + 1, window, "the window");
        vm.assertEq(jobs.summary(job).openPipelines, pipelines, "the pipelines");
    }

    function _turn(uint64 pipelines) private view returns (bytes[] memory) {
        return _turnWith(_judgements(job, Verdict.Accepted), pipelines);
    }

    /// @dev With no window open, there is nothing to close.
    function _turnWith(Judgement[] memory judgements, uint64 pipelines)
        private
        view
        returns (bytes[] memory calls)
    {
        (Scope memory next, Outcome memory outcome) = (_scope(job), _outcome());
        uint256 closes = judgements.length == 0 ? 0 : 1;
        (next.round, next.attempt, outcome.model) = (next.round + uint32(closes), 1, next.model);
        calls = new bytes[](closes + 2);
        calls[0] = abi.encodeCall(jobs.closeRound, (job, outcome, judgements));
        uint32 staffings = jobs.summary(job).staffings;
        calls[closes] = abi.encodeCall(jobs.openRound, (job, SECRET_HASH, pipelines, staffings));
        SignedCommitment[] memory signed = _commitments(next, pipelines);
        calls[closes + 1] = abi.encodeCall(jobs.commit, (job, next.round, 1, signed));
    }

    function _commitments(Scope memory scope, uint64 pipelines)
        private
        view
        returns (SignedCommitment[] memory signed)
    {
        signed = new SignedCommitment[](2 * _latecomers(pipelines).length);
        uint256 count = 0;
        for (uint8 index = 0; count < signed.length; ++index) {
            if ((pipelines >> index) & 1 == 0) continue;
            (address server, address[] memory trainers) = jobs.lineUp(job, index);
            signed[count++] = _sign(scope, server, index, SERVER_STAGE, "nothing")[0];
            signed[count++] = _sign(scope, trainers[0], index, 0, "nothing")[0];
        }
    }

    function _convicting(address seat) private view returns (Judgement[] memory judgements) {
        judgements = _judgements(job, Verdict.Accepted);
        for (uint256 i = 0; i < judgements.length; ++i) {
            if (judgements[i].seat == seat) judgements[i].verdict = Verdict.Fraud;
        }
    }

    function _trainer(uint8 pipeline) private view returns (address) {
        (, address[] memory trainers) = jobs.lineUp(job, pipeline);
        return trainers[0];
    }
}
