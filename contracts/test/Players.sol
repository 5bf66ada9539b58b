// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {Jobs} from "../src/Jobs.sol";
import {Registry} from "../src/Registry.sol";
import "../src/Types.sol";
import {Harness} from "./Harness.sol";

/// @dev Plays every party to a few overlapping jobs, well and badly, and keeps its own books.
/// Blind calls would hardly ever get past hiring, so each move looks at the job first.
abstract contract Players is Harness {
    struct Closed {
        uint32 round;
        uint8 attempt;
        Judgement judgement;
    }

    uint256 internal constant WORKERS = 12;

    address[] internal workers; // Every third is a server.
    mapping(address party => uint256) internal paidIn; // Stake and appeal bonds.
    mapping(address party => uint256) internal paidOut;
    mapping(address party => uint256) internal appealBondsGone; // Held or burnt.
    mapping(uint256 job => uint256) internal restorable;
    mapping(uint256 job => uint256) internal windowEnd;
    mapping(uint256 job => Closed[]) internal closed;
    mapping(Ruling ruling => uint256) internal deciding;
    uint256 internal retries;
    uint256 private dice;

    /// @dev The fuzzer's one entry. A refusal by the contracts is fine; a panic is not.
    function _play(uint256 seed) internal {
        dice = seed;
        uint256 count = jobs.jobCount();
        uint256 move = _roll(100);
        if (count == 0 || (move < 25 && jobs.summary(count).status >= Status.Ended)) {
            return _postAny();
        }
        uint256 job = count > 1 && _roll(4) == 0 ? count - 1 : count;
        if (move < 60) _progress(job);
        else if (move < 72) _appeal(job);
        else if (move < 86) _hear(job);
        else if (move < 91) _moveFunds();
        else _disrupt(job);

        Jobs.Summary memory found = jobs.summary(job);
        if (found.status == Status.Ended && windowEnd[job] == 0) {
            windowEnd[job] = vm.getBlockTimestamp() + jobs.terms(job).appealWindow;
        }
    }

    function _hireWorkers() internal {
        for (uint256 i = 0; i < WORKERS; ++i) {
            workers.push(_newNode(i % 3 == 0 ? Role.Server : Role.Trainer));
        }
    }

    function _postAny() private {
        Terms memory terms = _terms(uint32(1 + _roll(3)), uint8(1 + _roll(2)));
        (terms.bond, terms.validatorBond) = (0.02 ether, 0.01 ether);
        terms.serversCommit = _roll(4) == 0;
        terms.serverShareBps = uint16(_roll(BPS + 1));
        _post(terms, _roll(4), _roll(3) * _roll(20_000));
    }

    function _progress(uint256 job) private {
        Status status = jobs.summary(job).status;
        if (status == Status.Posted) _try(VALIDATOR, abi.encodeCall(Jobs.accept, (job)));
        else if (status == Status.Hiring) _staffAndOpen(job);
        else if (status == Status.Training) _commit(job);
        else if (status == Status.Judging) _judge(job);
        else if (jobs.summary(job).openAppeals != 0) _hear(job);
        else if (_roll(2) == 0) _appeal(job);
        else _wait(job, abi.encodeCall(Jobs.settle, (job)));
    }

    function _staffAndOpen(uint256 job) private {
        uint64 staffed = 0;
        for (uint8 pipeline = 0; pipeline < jobs.terms(job).pipelines; ++pipeline) {
            (address server, address[] memory trainers) = jobs.lineUp(job, pipeline);
            if (server == address(0)) {
                Hire[] memory hires = new Hire[](1);
                hires[0] = Hire(pipeline, server = _recruit(job, true));
                _try(VALIDATOR, abi.encodeCall(Jobs.hireServers, (job, hires)));
            }
            if (trainers.length == 0) trainers = new address[](1 + _roll(2));
            for (uint256 stage = 0; stage < trainers.length; ++stage) {
                if (trainers[stage] == address(0)) trainers[stage] = _recruit(job, false);
            }
            bytes memory staff = abi.encodeCall(Jobs.staff, (job, _lineUp(pipeline, trainers)));
            if (server != address(0) && _try(server, staff)) staffed |= uint64(1 << pipeline);
        }
        if (_try(VALIDATOR, abi.encodeCall(Jobs.openRound, (job, SECRET_HASH, staffed)))) return;
        _wait(job, abi.encodeCall(Jobs.windUp, (job)));
    }

    function _recruit(uint256 job, bool server) private returns (address) {
        for (uint256 i = 0; i < WORKERS; ++i) {
            if ((i % 3 == 0) != server) continue;
            if (_try(workers[i], abi.encodeCall(Jobs.applyTo, (job)))) return workers[i];
        }
        return address(0);
    }

    function _commit(uint256 job) private {
        Judgement[] memory seats = _judgements(job, Verdict.Absent);
        for (uint256 i = 0; i < seats.length; ++i) {
            if (_roll(10) != 0) _commitFor(job, seats[i].seat, "update");
        }
        if (_roll(3) != 0) return;
        vm.warp(vm.getBlockTimestamp() + jobs.terms(job).roundTimeout + 1);
        _try(CLIENT, abi.encodeCall(Jobs.sealRound, (job)));
    }

    function _commitFor(uint256 job, address node, bytes32 update) private {
        Scope memory scope = _scope(job);
        Seat memory seat = jobs.seat(job, node);
        SignedCommitment[] memory signed = _sign(scope, node, seat.pipeline, seat.stage, update);
        (address server,) = jobs.lineUp(job, seat.pipeline);
        _try(server, abi.encodeCall(Jobs.commit, (job, scope.round, scope.attempt, signed)));
    }

    function _judge(uint256 job) private {
        Scope memory scope = _scope(job);
        uint256 serial = _serial(job);
        Judgement[] memory judgements = _judgements(job, Verdict.Absent);
        uint256 withheld = 0;
        for (uint256 i = 0; i < judgements.length; ++i) {
            Seat memory seat = jobs.seat(job, judgements[i].seat);
            if (seat.committedIn != serial) continue;
            Verdict verdict = _roll(2) == 0 ? Verdict.Accepted : Verdict(_roll(5));
            if (seat.equivocated || (seat.challengedIn == serial && !seat.answered)) {
                verdict = Verdict.Fraud;
            }
            judgements[i].verdict = verdict;
            if (verdict > Verdict.Outranked && !seat.equivocated) withheld += _wage(job, seat);
        }
        Outcome memory outcome = Outcome(SECRET, bytes32(dice), "report", _roll(4) != 0, 0);
        if (!_try(VALIDATOR, abi.encodeCall(Jobs.closeRound, (job, outcome, judgements)))) return;

        Jobs.Summary memory found = jobs.summary(job);
        if (found.panel.length != 0) restorable[job] += withheld;
        if (!outcome.advance && found.status == Status.Hiring) ++retries;
        for (uint256 i = 0; i < judgements.length; ++i) {
            closed[job].push(Closed(scope.round, scope.attempt, judgements[i]));
        }
        closed[job].push(
            Closed(scope.round, scope.attempt, Judgement(address(0), Verdict.Accepted, 0))
        );
    }

    function _appeal(uint256 job) private {
        if (closed[job].length == 0) return;
        Closed memory target = closed[job][_roll(closed[job].length)];
        address subject = target.judgement.seat;
        address appellant = target.judgement.verdict == Verdict.Accepted ? CLIENT : subject;
        uint256 bond = jobs.terms(job).appealBond;
        bytes memory data =
            abi.encodeCall(Jobs.appeal, (job, target.round, target.attempt, subject));
        if (!_call(appellant, address(jobs), bond, data)) return;
        paidIn[appellant] += bond;
        appealBondsGone[appellant] += bond;
    }

    function _hear(uint256 job) private {
        uint32 count = jobs.summary(job).appealCount;
        if (count == 0) return _appeal(job);
        uint32 id = uint32(count - _roll(2) * _roll(count));
        Appeal memory appeal = jobs.hearing(job, id);
        if (!appeal.open) return;
        Ruling ruling = Ruling(_roll(4));
        if (ruling == Ruling.Dismissed) {
            if (vm.getBlockTimestamp() <= appeal.deadline) vm.warp(appeal.deadline + 1);
            _try(CLIENT, abi.encodeCall(Jobs.resolve, (job, id)));
        }
        for (uint256 i = _roll(2); i < 3; ++i) {
            _try(judges[i], abi.encodeCall(Jobs.vote, (job, id, ruling)));
        }

        appeal = jobs.hearing(job, id);
        if (appeal.open) return;
        ++deciding[ruling];
        if (2 * appeal.votes[uint8(Ruling.Upheld)] > jobs.summary(job).panel.length) return;
        restorable[job] -= appeal.withheld;
        appealBondsGone[appeal.byClient ? CLIENT : appeal.subject] -= jobs.terms(job).appealBond;
    }

    function _moveFunds() private {
        address party = _roll(4) == 0 ? (_roll(2) == 0 ? CLIENT : VALIDATOR) : _worker();
        uint128 amount = uint128(_roll(STAKE / 4));
        if (_roll(2) == 0) {
            _call(party, address(registry), 0, abi.encodeCall(Registry.unstake, (amount)));
        } else if (_call(party, address(registry), amount, abi.encodeCall(Registry.stake, ()))) {
            paidIn[party] += amount;
        }
        if (_roll(2) == 0) return;
        uint256 before = party.balance;
        _call(party, address(registry), 0, abi.encodeCall(Registry.withdraw, (payable(party))));
        paidOut[party] += party.balance - before;
    }

    function _disrupt(uint256 job) private {
        address[] memory one = new address[](1);
        one[0] = _worker();
        uint256 move = _roll(12);
        if (move == 0) _try(CLIENT, abi.encodeCall(Jobs.cancel, (job)));
        else if (move == 1) _try(VALIDATOR, abi.encodeCall(Jobs.abandon, (job, "")));
        else if (move == 2) _wait(job, abi.encodeCall(Jobs.windUp, (job)));
        else if (move == 3) _try(one[0], abi.encodeCall(Jobs.settle, (job)));
        else if (move == 4) _try(one[0], abi.encodeCall(Jobs.withdrawApplication, (job)));
        else if (move < 7) _try(VALIDATOR, abi.encodeCall(Jobs.dismiss, (job, one, "")));
        else if (move < 9) _commitFor(job, one[0], "another update");
        else _challenge(job, one[0]);
    }

    function _challenge(uint256 job, address node) private {
        if (!_try(VALIDATOR, abi.encodeCall(Jobs.challenge, (job, node, "\x01")))) return;
        if (_roll(2) == 0) vm.warp(jobs.seat(job, node).answerDeadline + 1);
        _try(node, abi.encodeCall(Jobs.answer, (job, "answer")));
    }

    function _wait(uint256 job, bytes memory data) private {
        _passDeadline(job);
        _try(_worker(), data);
    }

    function _try(address caller, bytes memory data) private returns (bool) {
        return _call(caller, address(jobs), 0, data);
    }

    function _call(address caller, address to, uint256 value, bytes memory data)
        private
        returns (bool)
    {
        if (caller == address(0)) return false;
        vm.prank(caller);
        (bool done, bytes memory why) = to.call{value: value}(data);
        bytes4 panic = bytes4(keccak256("Panic(uint256)"));
        require(done || (why.length >= 4 && bytes4(why) != panic), "a call failed with no reason");
        return done;
    }

    function _worker() private returns (address) {
        return workers[_roll(WORKERS)];
    }

    function _roll(uint256 sides) private returns (uint256) {
        dice = uint256(keccak256(abi.encode(dice)));
        return dice % sides;
    }

    /// @dev The open attempt's number among all the job's attempts.
    function _serial(uint256 job) private view returns (uint256 serial) {
        serial = 1;
        for (uint256 i = 0; i < closed[job].length; ++i) {
            if (closed[job][i].judgement.seat == address(0)) ++serial;
        }
    }

    function _wage(uint256 job, Seat memory seat) private view returns (uint256) {
        Terms memory terms = jobs.terms(job);
        uint256 server = (uint256(terms.pipelineWage) * terms.serverShareBps) / BPS;
        if (seat.role == Role.Server) return server;
        return ((terms.pipelineWage - server) * seat.shareBps) / BPS;
    }
}
