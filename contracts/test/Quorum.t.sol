// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "../src/Errors.sol";
import "../src/Types.sol";
import {Harness, vm} from "./Harness.sol";

contract QuorumTest is Harness {
    uint8 private constant PIPELINES = 5;

    function setUp() external {
        _deploy(address(0));
    }

    function testFuzz_ARoundGoesOnOnlyWithAQuorumThatHasCommitted(
        uint8 quorum,
        uint8 committed,
        uint8 late
    ) external {
        (quorum, committed, late) = (quorum % (PIPELINES + 1), committed % 31, late % 32);
        uint256 job = _openJob(1, quorum, 5_000);
        uint256 inTime = 0;
        bool whole = true;
        for (uint8 pipeline = 0; pipeline < PIPELINES; ++pipeline) {
            bool commits = (committed >> pipeline) & 1 == 1;
            if (commits) _deliver(job, pipeline);
            if ((late >> pipeline) & 1 == 1) continue;
            ++inTime;
            whole = whole && commits;
        }
        if (quorum == 0) vm.expectPartialRevert(NoQuorum.selector);
        else if (!whole) vm.expectPartialRevert(NotCommitted.selector);
        else if (inTime < quorum) vm.expectPartialRevert(BelowQuorum.selector);
        _leaveBehind(job, late);
    }

    function testFuzz_LateWorkNeverEarnsMoreThanWorkInTime(uint16 share, bool soundQuorum)
        external
    {
        share %= uint16(BPS + 1);
        uint256 job = _openJob(2, PIPELINES - 1, share);
        for (uint8 pipeline = 1; pipeline < PIPELINES; ++pipeline) {
            _deliver(job, pipeline);
        }
        _leaveBehind(job, 1);
        (, address[] memory slow) = jobs.lineUp(job, 0);
        (, address[] memory fast) = jobs.lineUp(job, 1);
        (, address[] memory doubted) = jobs.lineUp(job, 2);
        Judgement[] memory judgements = _judgements(job, Verdict.Accepted);
        for (uint256 i = 0; !soundQuorum && i < judgements.length; ++i) {
            if (judgements[i].seat == doubted[0]) judgements[i].verdict = Verdict.Absent;
        }
        _close(job, judgements);
        _deliver(job, 0);
        _closeLate(job, 0, Verdict.Late);

        uint256 wage = jobs.party(job, fast[0]).earned;
        uint256 due = soundQuorum ? (wage * share) / BPS : wage;
        vm.assertEq(jobs.party(job, slow[0]).earned, due, "the late wage");
    }

    function testFuzz_LateWorkHasAJudgeTimeoutHoweverLongItsAttemptTook(uint32 delay) external {
        uint256 job = _openJob(2, PIPELINES - 1, 5_000);
        for (uint8 pipeline = 1; pipeline < PIPELINES; ++pipeline) {
            _deliver(job, pipeline);
        }
        _leaveBehind(job, 1);
        _deliver(job, 0);
        uint256 first = jobs.lateWork(job, 0).deadline;
        uint256 closed = vm.getBlockTimestamp() + (delay % (3 * jobs.terms(job).judgeTimeout));
        vm.warp(closed);
        _close(job, _judgements(job, Verdict.Accepted));

        uint256 due = closed + jobs.terms(job).judgeTimeout;
        if (due < first) due = first;
        vm.warp(due);
        vm.expectPartialRevert(TooEarly.selector);
        jobs.dropLate(job, 0);
        vm.warp(due + 1);
        jobs.dropLate(job, 0);
    }

    function test_ALateSignatureIsGoodForItsOwnPipelineAlone() external {
        uint256 job = _openJob(2, 3, 5_000);
        for (uint8 pipeline = 2; pipeline < PIPELINES; ++pipeline) {
            _deliver(job, pipeline);
        }
        _leaveBehind(job, 3);
        SignedCommitment[] memory both = new SignedCommitment[](2);
        for (uint8 pipeline = 0; pipeline < 2; ++pipeline) {
            (, address[] memory trainers) = jobs.lineUp(job, pipeline);
            both[pipeline] = _sign(_scopeOf(job, pipeline), trainers[0], pipeline, 0, "update")[0];
        }
        vm.expectPartialRevert(NoSuchSeat.selector);
        jobs.commit(job, 1, 1, both);
    }

    function _openJob(uint32 rounds, uint8 quorum, uint16 shareBps) private returns (uint256 job) {
        Terms memory terms = _terms(rounds, PIPELINES);
        (terms.quorum, terms.lateShareBps) = (quorum, shareBps);
        job = _post(terms, 0, 0);
        _fill(job, 1);
        _openAll(job);
    }
}
