// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import "./Errors.sol";
import "./Events.sol";
import {Panels} from "./Panels.sol";
import {Rules} from "./Rules.sol";
import {Settlement} from "./Settlement.sol";
import "./Types.sol";

/// @title How a job starts, changes hands and ends
/// @dev Only its acting validator's fault can end an attempt that was never closed. Nobody else can
/// cut an audit short, and the client never pays for work that was not audited.
library Lifecycle {
    using Rules for Job;
    using Rules for Party;

    /// @dev The caller has set the job's id, and collected the budget.
    function post(Job storage job, Network storage network, Posting calldata posting) external {
        Terms calldata terms = posting.terms;
        _checkRanges(posting, network.minTimeout);
        job.registry = network.registry;
        job.client = msg.sender;
        job.validator = terms.validator;
        job.terms = terms;
        job.serversCommit = terms.serversCommit;
        job.budget = posting.budget;
        job.models[0] = terms.model;
        job.stopping = EndReason.None;
        job.postedAt = Rules.fromNow(0);
        job.postedBlock = uint48(block.number);
        job.deadline = Rules.fromNow(terms.hireTimeout);

        uint256 needed = terms.rounds * job.roundCost();
        require(posting.budget >= needed, BudgetTooSmall(posting.budget, needed));
        Rules.requireRange("validator_bond", terms.validatorBond, needed, type(uint96).max);
        _checkJudges(job, network, posting.panel);
        job.restricted = posting.allow.length != 0;
        for (uint256 i = 0; i < posting.allow.length; ++i) {
            job.allowed[posting.allow[i]] = true;
        }
        emit JobPosted(job.id, ++network.eventCount, msg.sender, job.deadline, posting);
    }

    function accept(Job storage job) external {
        _requireNamed(job);
        _requireAdmitted(job, msg.sender);
        Party storage party = job.parties[msg.sender];
        require(party.role != Role.Validator, AlreadyInJob(msg.sender));
        party.role = Role.Validator;
        party.bond = job.terms.validatorBond;
        emit Bonded(job.id, job.nextEvent(), msg.sender);

        address other = msg.sender == job.validator ? job.terms.standby : job.validator;
        if (other == address(0) || job.parties[other].role == Role.Validator) {
            job.status = Status.Hiring;
            job.deadline = Rules.fromNow(job.terms.hireTimeout);
            emit JobAccepted(job.id, job.nextEvent(), job.deadline);
        }
        job.registry.lock(msg.sender, party.bond);
    }

    function decline(Job storage job, string calldata reason) external {
        _requireNamed(job);
        end(job, EndReason.Declined, reason);
    }

    function abandon(Job storage job, string calldata reason, bool atOnce) external {
        job.requireValidator();
        job.requireRunning();
        bool nothingToJudge = job.seatsAwaited == job.seatsInRound && job.latePipelines == 0;
        if (atOnce) {
            return end(job, job.isFinishing() ? job.stopping : EndReason.Abandoned, reason);
        }
        if (job.isFinishing()) return;
        if (job.openPipelines == 0 || nothingToJudge) finish(job, EndReason.Abandoned, reason);
        else _stopAtClose(job, EndReason.Abandoned, reason);
    }

    function cancel(Job storage job) external {
        require(msg.sender == job.client, NotClient(job.client));
        job.requireRunning();
        stop(job, EndReason.Cancelled);
    }

    function windUp(Job storage job) external {
        job.requireRunning();
        if (!_isHeldTooLong(job, job.parties[msg.sender])) {
            Rules.requirePassed(job.deadline + (job.hasStandby() ? job.terms.challengeTimeout : 0));
        }
        // A validator that is not there cannot hand the model over.
        job.parties[job.validator].earned = 0;
        job.parties[job.terms.standby].earned = 0;
        end(job, EndReason.Expired, "");
    }

    function dropLate(Job storage job, uint8 index) external {
        LateWork storage late = job.lateWorkOf(index);
        // Or its seats would be paid again, should that attempt be dropped too.
        require(job.attempts[late.round][late.attempt].closed, WrongStatus(job.status));
        Rules.requirePassed(late.deadline);
        _dropLateWork(job, index);
        if (job.isFinishing() && job.latePipelines == 0) end(job, job.stopping, "");
    }

    function queryValidator(Job storage job) external {
        _requireStandby(job);
        require(job.queryDeadline == 0 && job.serial >= job.nextQueryIn, AlreadyQueried());
        job.nextQueryIn = job.serial + 1;
        job.queryDeadline = Rules.fromNow(job.terms.challengeTimeout);
        emit ValidatorQueried(job.id, job.nextEvent(), job.queryDeadline);
    }

    function answerQuery(Job storage job) external {
        job.requireValidator();
        job.requireRunning();
        require(job.queryDeadline != 0, NotChallenged(msg.sender));
        job.queryDeadline = 0;
        emit ValidatorQueried(job.id, job.nextEvent(), 0);
    }

    function takeOver(Job storage job) external {
        _requireStandby(job);
        bool queried = job.queryDeadline != 0 && job.queryDeadline < job.deadline;
        Rules.requirePassed(queried ? job.queryDeadline : job.deadline);
        _dropOpenWork(job);
        job.validator = msg.sender;
        job.queryDeadline = 0;
        job.status = Status.Hiring;
        job.deadline = Rules.fromNow(job.terms.hireTimeout);
        // The registry is this deployment's own, and these calls to it call nobody.
        // slither-disable-next-line reentrancy-events
        emit TakenOver(job.id, job.nextEvent(), job.deadline);
        if (job.stopping != EndReason.None && !job.auditsPending) end(job, job.stopping, "");
    }

    /// @dev Ends the job as soon as that costs its validator nothing. This, `finish` and `end` are
    /// for the other libraries too; `Jobs` does not expose them. The job must be running.
    function stop(Job storage job, EndReason reason) public {
        if (job.isFinishing()) return;
        if (job.openPipelines == 0 && !job.auditsPending) finish(job, reason, "");
        else _stopAtClose(job, reason, "");
    }

    /// @dev Ends the job once its late work is over, which cannot outlast the deadline set here.
    function finish(Job storage job, EndReason reason, string memory note) public {
        if (job.latePipelines == 0 || job.auditsPending) return end(job, reason, note);
        Rules.requireWithin(bytes(note).length, MAX_TEXT_BYTES);
        uint256 last = Rules.fromNow(0);
        for (uint8 index = 0; index < job.terms.pipelines; ++index) {
            Pipeline storage pipeline = job.pipelines[index];
            if (pipeline.late) last = Math.max(last, pipeline.lateWork.deadline);
        }
        job.stopping = reason;
        job.deadline = uint40(last) + job.terms.hireTimeout;
        emit JobFinishing(job.id, job.nextEvent(), reason, note, job.deadline);
    }

    function end(Job storage job, EndReason reason, string memory note) public {
        Rules.requireWithin(bytes(note).length, MAX_TEXT_BYTES);
        _dropOpenWork(job);
        if (job.auditsPending) {
            job.parties[job.validator].earned = 0;
            Settlement.limitBill(job, job.validator, job.auditedBill);
        }
        job.status = Status.Ended;
        job.deadline = Rules.fromNow(job.appealable ? job.terms.appealWindow : 0);
        // The registry is this deployment's own, and these calls to it call nobody.
        // slither-disable-next-line reentrancy-events
        emit JobEnded(job.id, job.nextEvent(), reason, note, job.deadline, job.reserve());
        if (job.appealable || job.members.length > MAX_SEATS_SETTLED_AT_ONCE) return;
        Settlement.payOut(job);
    }

    function _stopAtClose(Job storage job, EndReason reason, string memory note) private {
        Rules.requireWithin(bytes(note).length, MAX_TEXT_BYTES);
        // A validator that gives up may seal at once, so its reason stands over any other.
        if (job.stopping != EndReason.None && reason != EndReason.Abandoned) return;
        job.stopping = reason;
        emit JobStopping(job.id, job.nextEvent(), reason, note);
    }

    /// @dev The attempt goes first, while its late seats can still be told from the others.
    function _dropOpenWork(Job storage job) private {
        if (job.openPipelines != 0) _dropAttempt(job);
        for (uint8 index = 0; job.latePipelines != 0; ++index) {
            if (job.pipelines[index].late) _dropLateWork(job, index);
        }
    }

    function _dropAttempt(Job storage job) private {
        job.openPipelines = 0;
        job.attempts[job.roundsDone + 1][job.attempt].serial = job.serial;
        (uint96[] memory amounts, Transfer[] memory transfers) =
            _makeUp(job, job.members, job.serial, BPS);
        emit AttemptDropped(job.id, job.nextEvent(), job.members, amounts);
        job.registry.distribute(transfers);
    }

    function _dropLateWork(Job storage job, uint8 index) private {
        Pipeline storage pipeline = job.pipelines[index];
        address[] memory seats = new address[](1 + pipeline.size);
        seats[0] = pipeline.server;
        for (uint256 stage = 0; stage < pipeline.size; ++stage) {
            seats[1 + stage] = pipeline.trainers[stage];
        }
        job.endLateWork(index);
        (uint96[] memory amounts, Transfer[] memory transfers) =
            _makeUp(job, seats, pipeline.lateWork.serial, pipeline.lateWork.shareBps);
        // The registry is this deployment's own, and these calls to it call nobody.
        // slither-disable-next-line reentrancy-events
        emit LateWorkDropped(job.id, job.nextEvent(), seats, amounts, job.reserve());
        // The registry is this deployment's own, and there are at most 64 pipelines.
        // slither-disable-next-line calls-loop
        job.registry.distribute(transfers);
    }

    /// @dev The validator's bond makes up for the wages that seats miss, as their work is given up.
    function _makeUp(Job storage job, address[] memory seats, uint32 serial, uint256 partBps)
        private
        returns (uint96[] memory amounts, Transfer[] memory transfers)
    {
        transfers = new Transfer[](1 + seats.length);
        amounts = new uint96[](seats.length);
        uint256 spare = job.spareBond(job.validator);
        for (uint256 i = 0; i < seats.length; ++i) {
            uint96 wage = _missedWage(job, job.parties[seats[i]], serial, partBps);
            amounts[i] = wage <= spare - transfers[0].seized ? wage : 0;
            transfers[0].seized += amounts[i];
            transfers[1 + i] = Transfer(seats[i], 0, 0, amounts[i]);
        }
        transfers[0].account = job.validator;
        job.parties[job.validator].bond -= uint96(transfers[0].seized);
    }

    /// @dev It also does what the close would have: it ends the seat's challenge, which counts
    /// only if it was missed, and takes a guilty seat out of its pipeline.
    function _missedWage(Job storage job, Party storage seat, uint32 serial, uint256 partBps)
        private
        returns (uint96)
    {
        if (job.isLate(seat)) return 0;
        uint40 deadline = seat.answerDeadline;
        if (deadline != 0) {
            seat.answerDeadline = 0;
            if (Rules.hasPassed(deadline)) seat.defaulted = true;
        }
        if (seat.standing == Standing.Seated && seat.isGuilty()) job.vacate(seat);
        if (seat.committedIn != serial || seat.isGuilty()) return 0;
        return seat.wageRoundedDown(job.sharePpmAt(seat, 0, partBps));
    }

    /// @dev Extensions, challenges and closes with audits pending all move the job's deadline, so
    /// that alone would not free a seat that is leaving.
    function _isHeldTooLong(Job storage job, Party storage seat) private view returns (bool) {
        if (seat.isGuilty() || !(job.isWorking(seat) || job.awaitsAudit(seat))) return false;
        if (seat.resigning) return Rules.hasPassed(seat.resignedAt + MAX_HOLD);
        return seat.standing > Standing.Seated && Rules.hasPassed(seat.leftAt + MAX_HOLD);
    }

    function _checkJudges(Job storage job, Network storage network, address[] calldata panel)
        private
    {
        Terms storage terms = job.terms;
        _requireAdmitted(job, terms.validator);
        if (terms.standby != address(0)) {
            require(terms.standby != terms.validator, BadPanel(terms.standby));
            _requireAdmitted(job, terms.standby);
        }
        for (uint256 i = 0; i < panel.length; ++i) {
            address member = panel[i];
            require(!job.isPrincipal(member) && !job.isOnNamedPanel(member), BadPanel(member));
            _requireAdmitted(job, member);
            job.panel.push(member);
        }
        uint256 size = panel.length;
        if (terms.panelPool != 0) {
            size = Panels.choose(network, job, 0, block.number + 1).length;
            require(size >= DRAWN_PANEL, TooFewVolunteers(size, DRAWN_PANEL));
            uint256 least = network.panelBond / MAX_PANEL_BOND_RATIO;
            Rules.requireRange("panel_fee", terms.panelFee, least, type(uint96).max);
        }
        uint256 fees = size * terms.panelFee;
        Rules.requireRange("appeal_bond", terms.appealBond, fees, type(uint96).max);
    }

    function _requireNamed(Job storage job) private view {
        if (msg.sender != job.terms.standby) job.requireValidator();
        job.requireStatus(Status.Posted);
    }

    function _requireStandby(Job storage job) private view {
        job.requireRunning();
        require(job.hasStandby() && msg.sender == job.terms.standby, NotStandby(msg.sender));
    }

    function _requireAdmitted(Job storage job, address node) private view {
        // The registry is this deployment's own, and a panel has at most seven members.
        // slither-disable-next-line calls-loop
        require(job.registry.isValidator(node), NotAdmitted(node));
    }

    function _checkRanges(Posting calldata posting, uint256 floor) private pure {
        Terms calldata terms = posting.terms;
        Rules.requireWithin(posting.notice.length, MAX_NOTICE_BYTES);
        Rules.requireRange("allow", posting.allow.length, 0, MAX_ALLOW);
        Rules.requireRange("panel", posting.panel.length, 0, terms.panelPool == 0 ? MAX_PANEL : 0);
        // So that the count of all attempts fits in 32 bits.
        Rules.requireRange("rounds", terms.rounds, 1, type(uint24).max);
        Rules.requireRange("pipelines", terms.pipelines, 1, MAX_PIPELINES);
        Rules.requireRange("max_trainers", terms.maxTrainers, 1, MAX_TRAINERS);
        // Where servers hold the weights, no round can go on without one.
        Rules.requireRange("quorum", terms.quorum, 0, terms.serversCommit ? 0 : terms.pipelines);
        Rules.requireRange("server_share_bps", terms.serverShareBps, 0, BPS);
        Rules.requireRange("late_share_bps", terms.lateShareBps, 0, BPS);
        Rules.requireRange("metered_bps", terms.meteredBps, 0, BPS);
        Rules.requireRange("max_attempts", terms.maxAttempts, 1, type(uint8).max);
        Rules.requireRange("hire_timeout", terms.hireTimeout, floor, MAX_TIMEOUT);
        Rules.requireRange("round_timeout", terms.roundTimeout, floor, MAX_TIMEOUT);
        Rules.requireRange("judge_timeout", terms.judgeTimeout, floor, MAX_TIMEOUT);
        uint256 slowest = terms.meteredBps == 0 ? 0 : terms.judgeTimeout;
        Rules.requireRange("round_interval", terms.roundInterval, 0, slowest);
        uint256 longest = terms.panelPool == 0 ? MAX_TIMEOUT : MAX_DRAWN_TIMEOUT;
        Rules.requireRange("challenge_timeout", terms.challengeTimeout, floor, longest);
        if (terms.panelPool == 0 && posting.panel.length == 0) floor = 0;
        Rules.requireRange("appeal_window", terms.appealWindow, floor, MAX_TIMEOUT);
        Rules.requireRange("hearing_timeout", terms.hearingTimeout, floor, longest);
    }
}
