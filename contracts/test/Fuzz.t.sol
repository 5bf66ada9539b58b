// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "../src/Errors.sol";
import {Jobs} from "../src/Jobs.sol";
import "../src/Types.sol";
import {Harness, vm} from "./Harness.sol";

contract FuzzTest is Harness {
    function setUp() external {
        _deploy(address(0));
    }

    function testFuzz_ASignatureIsGoodInOneScopeAlone(uint8 field, uint256 noise) external {
        uint256 job = _post(_terms(2, 1), 0, 0);
        _fill(job, 1);
        _openAll(job);
        (, address[] memory trainers) = jobs.lineUp(job, 0);

        Scope memory other = _scope(job);
        noise |= 1;
        if (field % 6 == 0) other.chainId ^= noise;
        if (field % 6 == 1) other.verifier = address(uint160(other.verifier) ^ uint160(noise));
        if (field % 6 == 2) other.job ^= noise;
        if (field % 6 == 3) other.round ^= uint32(noise);
        if (field % 6 == 4) other.attempt ^= uint8(noise);
        if (field % 6 == 5) other.model ^= bytes32(noise);
        SignedCommitment[] memory signed = _sign(other, trainers[0], 0, 0, "update");
        vm.expectPartialRevert(BadSignature.selector);
        jobs.commit(job, 1, 1, signed);

        signed = _sign(_scope(job), trainers[0], 0, 0, "update");
        jobs.commit(job, 1, 1, signed);
        vm.chainId(block.chainid + 1); // A fork.
        vm.expectPartialRevert(BadSignature.selector);
        jobs.commit(job, 1, 1, signed);
    }

    function testFuzz_WagesNeverExceedTheirAllotment(uint88 wage, uint16 share, uint8 stages)
        external
    {
        Terms memory terms = _terms(1, 1);
        (terms.pipelineWage, terms.serverShareBps) = (wage, uint16(share % (BPS + 1)));
        terms.validatorBond = uint96(_roundCost(terms));
        _fund(VALIDATOR, terms.validatorBond);
        vm.prank(VALIDATOR);
        registry.stake{value: terms.validatorBond}(terms.validatorBond);
        stages = 1 + stages % 8;
        uint256 job = _post(terms, 0, 0);
        _fill(job, stages);
        _openAll(job);
        _deliver(job, 0);
        _close(job, _judgements(job, Verdict.Accepted));

        address[] memory members = jobs.summary(job).members;
        uint256 paid = 0;
        for (uint256 i = 0; i < members.length; ++i) {
            paid += registry.account(members[i]).balance;
        }
        uint256 dust = registry.account(CLIENT).balance;
        vm.assertEq(paid + dust, wage, "wages and refund");
        vm.assertLe(dust, stages - 1, "dust");
    }

    function testFuzz_ABondCannotLeaveBeforeItsAppealWindowEnds(uint16 wait, bool dismissed)
        external
    {
        Terms memory terms = _terms(2, 1);
        uint256 job = _post(terms, 1, 0);
        _fill(job, 1);
        _openAll(job);
        _deliver(job, 0);
        _close(job, _judgements(job, Verdict.Accepted));
        (, address[] memory trainers) = jobs.lineUp(job, 0);
        if (dismissed) {
            vm.prank(VALIDATOR);
            jobs.dismiss(job, trainers, "");
        }
        vm.prank(CLIENT);
        jobs.cancel(job);

        vm.warp(vm.getBlockTimestamp() + wait % (terms.appealWindow + 1));
        vm.expectPartialRevert(TooEarly.selector);
        jobs.settle(job);
        vm.expectPartialRevert(InsufficientStake.selector);
        vm.prank(trainers[0]);
        registry.unstake(uint128(STAKE - terms.bond + 1));

        _passDeadline(job);
        jobs.settle(job);
        vm.prank(trainers[0]);
        registry.unstake(STAKE);
    }

    function testFuzz_AStrangerHasNoPowerBeforeADeadline(address stranger, uint8 move) external {
        Terms memory terms = _terms(2, 1);
        terms.standby = STANDBY;
        uint256 job = _post(terms, 1, 0);
        _fill(job, 1);
        _commitAll(job);
        vm.assume(stranger != CLIENT && stranger != VALIDATOR && stranger != STANDBY);
        Judgement[] memory judgements = _judgements(job, Verdict.Fraud);
        bytes[12] memory calls = [
            abi.encodeCall(Jobs.cancel, (job)),
            abi.encodeCall(Jobs.abandon, (job, "", true)),
            abi.encodeCall(Jobs.windUp, (job)),
            abi.encodeCall(Jobs.settle, (job)),
            abi.encodeCall(Jobs.dismiss, (job, new address[](0), "")),
            abi.encodeCall(Jobs.challenge, (job, judgements[0].seat, "")),
            abi.encodeCall(Jobs.closeRound, (job, _outcome(), judgements)),
            abi.encodeCall(Jobs.extendDeadline, (job)),
            abi.encodeCall(Jobs.queryValidator, (job)),
            abi.encodeCall(Jobs.takeOver, (job)),
            abi.encodeCall(Jobs.releaseBond, (job, judgements[0].seat)),
            abi.encodeCall(Jobs.commitVote, (job, 1, "ballot"))
        ];
        vm.prank(stranger);
        (bool done,) = address(jobs).call(calls[move % calls.length]);
        require(!done, "a stranger moved the job");
    }

    function test_EveryPieceOfTextIsBounded() external {
        uint256 job = _post(_terms(2, 1), 0, 0);
        string memory long = string(new bytes(MAX_TEXT_BYTES + 1));
        _expectTooLong(abi.encodeCall(Jobs.decline, (job, long)));
        _fill(job, 1);
        _expectTooLong(abi.encodeCall(Jobs.abandon, (job, long, false)));
        _expectTooLong(abi.encodeCall(Jobs.announce, (job, long)));
        _expectTooLong(abi.encodeCall(Jobs.dismiss, (job, new address[](0), long)));
        _openAll(job);
        _deliver(job, 0);
        bytes memory bitmap = new bytes(MAX_BITMAP_BYTES + 1);
        _expectTooLong(abi.encodeCall(Jobs.challenge, (job, CLIENT, bitmap)));
        _expectTooLong(abi.encodeCall(Jobs.abandon, (job, long, false)));
        _expectTooLong(abi.encodeCall(Jobs.appeal, (job, Decision(1, 1, CLIENT), bytes(long))));
    }

    function _expectTooLong(bytes memory data) private {
        vm.prank(VALIDATOR);
        (, bytes memory why) = address(jobs).call(data);
        require(bytes4(why) == TooLong.selector, "not refused for its length");
    }
}
