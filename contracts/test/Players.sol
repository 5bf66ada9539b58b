// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {Jobs} from "../src/Jobs.sol";
import {Registry} from "../src/Registry.sol";
import "../src/Types.sol";
import {Books} from "./Books.sol";
import {Vm, vm} from "./Harness.sol";

/// @dev Plays every party to a few overlapping jobs, well and badly. Blind calls would hardly ever
/// get past hiring, so each move looks at the job first.
contract Players is Books {
    uint256 private constant WORKERS = 12;
    address private constant STRANGER = address(0x57124);

    address[] private workers; // Every third is a server.
    mapping(uint256 job => Decision[]) private decisions;
    mapping(uint256 job => uint256[]) private closedAt;
    uint256 private dice;

    constructor(address token_) {
        _deploy(token_);
        for (uint256 i = 0; i < WORKERS; ++i) {
            workers.push(_newNode(i % 3 == 0 ? Role.Server : Role.Trainer));
        }
        parties = workers;
        for (uint256 i = 0; i < judges.length; ++i) {
            parties.push(judges[i]);
        }
        parties.push(VALIDATOR);
        parties.push(STANDBY);
        parties.push(CLIENT);
        for (uint256 i = 0; i < parties.length; ++i) {
            worth[parties[i]] = _holdings(parties[i]) + registry.account(parties[i]).stake;
        }
    }

    /// @dev The fuzzer favours a few seeds, so each is mixed with all that came before.
    function play(uint256 seed) external {
        dice ^= seed;
        for (uint256 i = 0; i < 4; ++i) {
            vm.warp(vm.getBlockTimestamp() + 1);
            _nextBlock();
            _move();
        }
    }

    /// @dev Every state has an exit whoever vanishes: a stranger frees every unit.
    function freeEverything() external {
        for (uint256 job = 1; job <= jobs.jobCount(); ++job) {
            _finish(job);
        }
        (,,, address[] memory listed) = jobs.settings();
        for (uint256 i = 0; i < listed.length; ++i) {
            _must(listed[i], abi.encodeCall(Jobs.leavePanels, (listed[i])));
        }
        for (uint256 i = 0; i < parties.length; ++i) {
            uint128 stake = registry.account(parties[i]).stake;
            vm.prank(parties[i]);
            registry.unstake(stake);
            if (registry.account(parties[i]).balance == 0) continue;
            vm.prank(parties[i]);
            registry.withdraw(payable(parties[i]));
        }
        vm.assertEq(_holdings(address(registry)), registry.burnt(), "money left behind");
    }

    function _move() private {
        uint256 count = jobs.jobCount();
        uint256 move = _roll(100);
        bool over = count == 0 || tallies[count].settled;
        if (over || (move < 15 && jobs.summary(count).status == Status.Ended)) return _postAny();
        uint256 job = count > 1 && !tallies[count - 1].settled && _chance(3) ? count - 1 : count;
        if (move < 66) _progress(job);
        else if (move < 74) _appeal(job);
        else if (move < 82) _hear(job);
        else if (move < 84) _moveFunds();
        else if (move < 86) _moveVolunteer();
        else if (move < 96) _disturbSeat(job, _member(job));
        else _disturbJob(job);
    }

    /// @dev Bonds are often barely enough, since that is where the arithmetic can fail.
    function _postAny() private {
        if (jobs.jobCount() > 1) _finish(jobs.jobCount() - 1);
        Terms memory terms = _terms(uint32(1 + _roll(4)), uint8(1 + _roll(2)));
        if (_chance(2)) (terms.standby, terms.standbyFee) = (STANDBY, 211);
        terms.serversCommit = _chance(4);
        if (!terms.serversCommit && !_chance(4)) (terms.pipelines, terms.quorum) = (2, 1);
        terms.serverShareBps = uint16(_roll(BPS + 1));
        terms.lateShareBps = uint16(_roll(BPS + 1));
        terms.meteredBps = uint16(_roll(2) * _roll(BPS + 1));
        if (terms.meteredBps != 0 && _chance(2)) {
            terms.roundInterval = terms.judgeTimeout - uint32(_roll(2) * _roll(terms.judgeTimeout));
            terms.rounds += uint32(MAX_EARLY_CLOSES);
        }
        terms.bond = uint96(_roll(60_000));
        terms.validatorBond = uint96(terms.rounds * _roundCost(terms) + _roll(3) * _roll(40_000));
        if (_chance(2)) terms.panelPool = POOL;
        for (uint256 i = WORKERS; parties[i] != CLIENT; ++i) {
            registry.admit(parties[i]);
            if (!_chance(3)) _try(parties[i], abi.encodeCall(Jobs.volunteer, (_pools(2))));
        }
        uint256 named = terms.panelPool == 0 ? _roll(5) : 0;
        Posting memory posting = _posting(terms, named, _roll(3) * _roll(40_000));
        _call(CLIENT, address(jobs), posting.budget, abi.encodeCall(Jobs.post, (posting)));
    }

    function _progress(uint256 job) private {
        Jobs.Summary memory found = jobs.summary(job);
        if (_chance(3) && _progressLate(job, found.validator)) return;
        if (found.status == Status.Posted) _accept(job);
        else if (found.status == Status.Hiring) _staffAndOpen(job, found.validator);
        else if (found.status == Status.Training) _commit(job);
        else if (found.status == Status.Judging) _judge(job, found);
        else if (found.openAppeals != 0) _hear(job);
        else if (!_chance(3)) _appeal(job);
        else _finish(job);
    }

    function _accept(uint256 job) private {
        _try(VALIDATOR, abi.encodeCall(Jobs.accept, (job)));
        if (_chance(15)) _try(STANDBY, abi.encodeCall(Jobs.decline, (job, "")));
        _try(STANDBY, abi.encodeCall(Jobs.accept, (job)));
    }

    function _staffAndOpen(uint256 job, address validator) private {
        uint64 staffed = 0;
        for (uint8 pipeline = 0; pipeline < jobs.terms(job).pipelines; ++pipeline) {
            if (jobs.lateWork(job, pipeline).serial != 0) continue;
            if (_staff(job, pipeline, validator)) staffed |= uint64(1 << pipeline);
        }
        if (staffed > 2 && _chance(8)) staffed = uint64(1 + _roll(2));
        if (staffed == 0 || tallies[job].finishing) {
            if (_chance(4) || !_progressLate(job, validator)) _disturbJob(job);
            return;
        }
        uint32 staffings = jobs.summary(job).staffings;
        _must(validator, abi.encodeCall(Jobs.openRound, (job, SECRET_HASH, staffed, staffings)));
        if (!_chance(4)) _commit(job);
    }

    function _staff(uint256 job, uint8 pipeline, address validator) private returns (bool) {
        (address server, address[] memory trainers) = jobs.lineUp(job, pipeline);
        if (server == address(0)) {
            Hire[] memory hires = new Hire[](1);
            hires[0] = Hire(pipeline, server = _recruit(job, Role.Server));
            if (!_try(validator, abi.encodeCall(Jobs.hireServers, (job, hires)))) return false;
        }
        if (trainers.length == 0) trainers = new address[](1 + _roll(2));
        bool whole = true;
        for (uint256 stage = 0; stage < trainers.length; ++stage) {
            if (trainers[stage] != address(0)) continue;
            (trainers[stage], whole) = (_recruit(job, Role.Trainer), false);
        }
        return whole || _try(server, abi.encodeCall(Jobs.staff, (job, _lineUp(pipeline, trainers))));
    }

    function _recruit(uint256 job, Role role) private returns (address) {
        uint96 ask = _highestAsk(job, role);
        if (_chance(3)) ask = uint96(_roll(ask + 1));
        for (uint256 i = 0; i < WORKERS; ++i) {
            if ((i % 3 == 0) != (role == Role.Server)) continue;
            if (_try(workers[i], abi.encodeCall(Jobs.applyTo, (job, ask)))) return workers[i];
        }
        return address(0);
    }

    function _commit(uint256 job) private {
        Judgement[] memory seats = _judgements(job, Verdict.Absent);
        uint256 slow = jobs.terms(job).quorum != 0 && !_chance(3) ? 1 + _roll(2) : 0;
        for (uint256 i = 0; i < seats.length; ++i) {
            bool late = (slow >> jobs.party(job, seats[i].seat).pipeline) & 1 == 1;
            if (!_chance(late ? 2 : 12)) _commitFor(job, seats[i].seat, "update");
        }
        _try(
            jobs.summary(job).validator,
            abi.encodeCall(Jobs.declareQuorum, (job, _latecomers(slow)))
        );
        if (jobs.summary(job).status != Status.Training || _chance(3)) return;
        vm.warp(vm.getBlockTimestamp() + jobs.terms(job).roundTimeout + 1);
        _must(STRANGER, abi.encodeCall(Jobs.sealRound, (job)));
    }

    function _commitFor(uint256 job, address node, bytes32 update) private {
        Party memory seat = jobs.party(job, node);
        Scope memory scope = _scopeOf(job, seat.pipeline);
        SignedCommitment[] memory signed = _sign(scope, node, seat.pipeline, seat.stage, update);
        (address server,) = jobs.lineUp(job, seat.pipeline);
        _try(server, abi.encodeCall(Jobs.commit, (job, scope.round, scope.attempt, signed)));
    }

    /// @return Whether there was late work whose attempt has closed.
    function _progressLate(uint256 job, address validator) private returns (bool) {
        uint8 pipeline = jobs.lateWork(job, 0).serial == 0 ? 1 : 0;
        LateWork memory late = jobs.lateWork(job, pipeline);
        bool open = late.serial == tallies[job].serial && jobs.summary(job).openPipelines != 0;
        if (late.serial == 0 || open) return false;
        Judgement[] memory judgements = _judgementsOf(job, 1 << pipeline, Verdict.Absent);
        for (uint256 i = 0; i < judgements.length; ++i) {
            if (!_chance(12)) _commitFor(job, judgements[i].seat, "update");
        }
        if (_chance(8)) {
            _pass(late.deadline);
            _must(STRANGER, abi.encodeCall(Jobs.dropLate, (job, pipeline)));
            return true;
        }
        if (!jobs.lateWork(job, pipeline).isSealed) {
            _pass(late.commitDeadline);
            _must(STRANGER, abi.encodeCall(Jobs.sealLate, (job, pipeline)));
        }
        for (uint256 i = 0; i < judgements.length; ++i) {
            Verdict verdict = _verdict(jobs.party(job, judgements[i].seat), late.serial);
            judgements[i].verdict = verdict <= Verdict.Outranked ? Verdict.Late : verdict;
        }
        _note(late.shareBps > jobs.terms(job).lateShareBps, "late work at a whole wage");
        _must(
            validator, abi.encodeCall(Jobs.closeLate, (job, pipeline, LATE_SECRET, "", judgements))
        );
        for (uint256 i = 0; i < judgements.length; ++i) {
            _remember(job, late.round, late.attempt, judgements[i]);
        }
        return true;
    }

    function _judge(uint256 job, Jobs.Summary memory found) private {
        if (_chance(10)) _try(found.validator, abi.encodeCall(Jobs.extendDeadline, (job)));
        Judgement[] memory judgements = _judgements(job, Verdict.Absent);
        for (uint256 i = 0; i < judgements.length; ++i) {
            judgements[i].verdict =
                _verdict(jobs.party(job, judgements[i].seat), tallies[job].serial);
            if (_chance(2)) judgements[i].usageBps = uint16(_roll(BPS + 1));
        }
        Outcome memory outcome = _outcome();
        (outcome.model, outcome.advance, outcome.audited) =
        (bytes32(dice), !_chance(5), !_chance(5));
        if (found.roundsDone != 0 && _chance(3)) {
            Judgement memory forger = judgements[_roll(judgements.length)];
            forger.verdict = Verdict.Fraud;
            outcome.forgedRound = uint32(1 + _roll(found.roundsDone));
            (outcome.forger, outcome.advance) = (forger.seat, false);
        }
        bytes memory close = abi.encodeCall(Jobs.closeRound, (job, outcome, judgements));
        // A rollback may name a seat that cannot be convicted, or did not work then.
        if (outcome.forgedRound == 0) _closeOrTurn(job, found, close);
        else if (!_try(found.validator, close)) return;
        _checkPace(job);

        for (uint256 i = 0; i < judgements.length; ++i) {
            _remember(job, found.roundsDone + 1, found.attempt, judgements[i]);
        }
        decisions[job].push(Decision(found.roundsDone + 1, found.attempt, address(0)));
        if (outcome.forgedRound == 0 || _chance(2)) return;
        _file(job, Decision(found.roundsDone + 1, found.attempt, outcome.forger));
    }

    /// @dev No interval holds a close back for longer than itself.
    function _closeOrTurn(uint256 job, Jobs.Summary memory found, bytes memory close) private {
        bytes[] memory calls = new bytes[](2);
        calls[0] = close;
        calls[1] = abi.encodeCall(
            Jobs.openRound, (job, SECRET_HASH, found.openPipelines, found.staffings)
        );
        if (_chance(2) && _try(found.validator, abi.encodeCall(jobs.multicall, (calls)))) {
            return _note(true, "close and opening in one call");
        }
        if (_try(found.validator, close)) return;
        _note(true, "close held back");
        vm.warp(vm.getBlockTimestamp() + jobs.terms(job).roundInterval);
        _must(found.validator, close);
    }

    /// @dev Of any closes in a row, all but a few took an interval each. The last one is free.
    function _checkPace(uint256 job) private {
        if (tallies[job].finishing || jobs.summary(job).status >= Status.Ended) return;
        uint256[] storage times = closedAt[job];
        times.push(vm.getBlockTimestamp());
        for (uint256 i = 0; i + MAX_EARLY_CLOSES < times.length; ++i) {
            uint256 least = (times.length - i - MAX_EARLY_CLOSES) * jobs.terms(job).roundInterval;
            vm.assertLe(least, vm.getBlockTimestamp() - times[i], "the time that closes took");
        }
    }

    /// @dev Most verdicts pay, so appeals that are picked at random would seldom be a seat's.
    function _remember(uint256 job, uint32 round, uint8 attempt, Judgement memory judgement)
        private
    {
        Decision memory decision = Decision(round, attempt, judgement.seat);
        decisions[job].push(decision);
        if (judgement.verdict == Verdict.Unverified) _file(job, decision);
    }

    function _verdict(Party memory seat, uint32 serial) private returns (Verdict verdict) {
        _pass(seat.answerDeadline);
        _note(seat.answerDeadline != 0, "missed challenge");
        if (seat.defaulted || seat.answerDeadline != 0) return Verdict.Fraud;
        bool server = seat.stage == SERVER_STAGE;
        if (seat.committedIn != serial) {
            return server && _chance(5) ? Verdict.Fraud : Verdict.Absent;
        }
        verdict = _chance(3) ? Verdict(_roll(5)) : Verdict.Accepted;
        if (server && (verdict == Verdict.Absent || verdict == Verdict.Unverified)) {
            return Verdict.Outranked;
        }
    }

    function _appeal(uint256 job) private {
        if (decisions[job].length == 0) return;
        if (jobs.summary(job).status == Status.Ended && _chance(4)) {
            return _file(job, Decision(0, 0, address(0)));
        }
        _file(job, decisions[job][_roll(decisions[job].length)]);
    }

    function _file(uint256 job, Decision memory decision) private {
        bytes memory data = abi.encodeCall(Jobs.appeal, (job, decision, ""));
        if (_try(decision.subject, data)) return;
        _call(CLIENT, address(jobs), jobs.terms(job).appealBond, data);
    }

    function _hear(uint256 job) private {
        uint32 id = jobs.summary(job).appealCount;
        while (id != 0 && (!jobs.hearing(job, id).open || _chance(8))) --id;
        if (id == 0) return;
        if (jobs.hearing(job, id).drawBlock != 0) {
            if (_chance(10)) vm.roll(vm.getBlockNumber() + 300);
            _must(STRANGER, abi.encodeCall(Jobs.resolve, (job, id)));
            if (_chance(3)) return;
        }
        Appeal memory appeal = jobs.hearing(job, id);
        if (appeal.drawBlock == 0) _vote(job, id, appeal);
    }

    function _vote(uint256 job, uint32 id, Appeal memory appeal) private {
        Ruling[MAX_PANEL] memory votes;
        Ruling usual = Ruling(_roll(4));
        uint256 silence = _chance(4) ? 2 : 20;
        for (uint256 i = 0; i < appeal.panel.length; ++i) {
            votes[i] = _chance(5) ? Ruling(_roll(4)) : usual;
            bytes32 ballot = _ballot(appeal.panel[i], votes[i]);
            if (_chance(silence)) continue;
            _try(appeal.panel[i], abi.encodeCall(Jobs.commitVote, (job, id, ballot)));
        }
        if (jobs.hearing(job, id).ballotsCast < appeal.panel.length) _pass(appeal.ballotDeadline);
        for (uint256 i = 0; i < appeal.panel.length; ++i) {
            if (_chance(silence)) continue;
            _try(appeal.panel[i], abi.encodeCall(Jobs.revealVote, (job, id, votes[i], SECRET)));
        }
        appeal = jobs.hearing(job, id);
        if (appeal.open && appeal.drawBlock == 0) _resolve(job, id);
    }

    function _moveFunds() private {
        address party = parties[_roll(parties.length)];
        uint128 amount = uint128(_roll(STAKE / 4));
        if (_chance(2)) _call(party, address(registry), amount, _stake(amount));
        else _call(party, address(registry), 0, abi.encodeCall(Registry.unstake, (amount)));
        if (_chance(2)) return;
        _call(party, address(registry), 0, abi.encodeCall(Registry.withdraw, (payable(party))));
    }

    function _moveVolunteer() private {
        address judge = judges[_roll(judges.length)];
        if (_chance(2)) registry.revoke(judge);
        _try(_chance(2) ? judge : STRANGER, abi.encodeCall(Jobs.leavePanels, (judge)));
    }

    function _disturbSeat(uint256 job, address node) private {
        address validator = jobs.summary(job).validator;
        address[] memory one = new address[](1);
        one[0] = node;
        uint256 move = _roll(10);
        if (move < 1) {
            _try(validator, abi.encodeCall(Jobs.dismiss, (job, one, "")));
        } else if (move < 3) {
            _try(node, abi.encodeCall(Jobs.resign, (job)));
        } else if (move < 5) {
            _commitFor(job, node, "another update");
        } else if (move < 8) {
            _try(validator, abi.encodeCall(Jobs.challenge, (job, node, "\x01")));
            if (_chance(2)) _try(node, abi.encodeCall(Jobs.answer, (job, "answer")));
        } else {
            vm.warp(vm.getBlockTimestamp() + jobs.terms(job).appealWindow + 1);
            for (uint256 i = 0; i < WORKERS; ++i) {
                _try(STRANGER, abi.encodeCall(Jobs.releaseBond, (job, workers[i])));
            }
        }
    }

    function _disturbJob(uint256 job) private {
        address validator = jobs.summary(job).validator;
        uint256 move = _roll(10);
        if (move < 2) {
            _try(CLIENT, abi.encodeCall(Jobs.cancel, (job)));
        } else if (move < 3) {
            _try(validator, abi.encodeCall(Jobs.abandon, (job, "", _chance(2))));
        } else if (move < 4) {
            _finish(job);
        } else {
            _try(STANDBY, abi.encodeCall(Jobs.queryValidator, (job)));
            if (_chance(5)) _try(validator, abi.encodeCall(Jobs.answerQuery, (job)));
            vm.warp(vm.getBlockTimestamp() + (_chance(2) ? FLOOR + 1 : 2_000));
            _try(STANDBY, abi.encodeCall(Jobs.takeOver, (job)));
        }
    }

    /// @dev Everyone but a stranger has vanished.
    function _finish(uint256 job) private {
        if (tallies[job].settled) return;
        _pass(jobs.summary(job).deadline + FLOOR);
        if (jobs.summary(job).status < Status.Ended) {
            _must(STRANGER, abi.encodeCall(Jobs.windUp, (job)));
        }
        for (uint32 id = 1; id <= jobs.summary(job).appealCount; ++id) {
            // Each draw takes a call, its count another, and a block hash that is lost a third.
            for (uint256 i = 0; i < 3 * MAX_DRAWS && jobs.hearing(job, id).open; ++i) {
                _resolve(job, id);
            }
        }
        _passDeadline(job);
        if (!tallies[job].settled) _must(STRANGER, abi.encodeCall(Jobs.settle, (job)));
    }

    function _resolve(uint256 job, uint32 id) private {
        _nextBlock();
        _pass(jobs.hearing(job, id).ballotDeadline + FLOOR);
        _must(STRANGER, abi.encodeCall(Jobs.resolve, (job, id)));
    }

    function _must(address caller, bytes memory data) private {
        require(_try(caller, data), "a call that must work was refused");
    }

    function _try(address caller, bytes memory data) private returns (bool) {
        return _call(caller, address(jobs), 0, data);
    }

    /// @dev A refusal by the contracts is fine; a panic is not.
    function _call(address caller, address to, uint256 amount, bytes memory data)
        private
        returns (bool)
    {
        if (caller == address(0)) return false;
        vm.recordLogs();
        vm.prank(caller);
        (bool done, bytes memory why) = to.call{value: _ether(amount)}(data);
        Vm.Log[] memory logs = vm.getRecordedLogs();
        bytes4 panic = bytes4(keccak256("Panic(uint256)"));
        require(done || (why.length >= 4 && bytes4(why) != panic), "a call failed with no reason");
        for (uint256 i = 0; done && i < logs.length; ++i) {
            _enter(logs[i]);
        }
        return done;
    }

    function _member(uint256 job) private returns (address) {
        address[] memory members = jobs.summary(job).members;
        return members.length == 0 ? workers[0] : members[_roll(members.length)];
    }

    function _chance(uint256 oneIn) private returns (bool) {
        return _roll(oneIn) == 0;
    }

    function _roll(uint256 sides) private returns (uint256) {
        dice = uint256(keccak256(abi.encode(dice)));
        return dice % sides;
    }

    function _stake(uint128 amount) private pure returns (bytes memory) {
        return abi.encodeCall(Registry.stake, (amount));
    }
}
