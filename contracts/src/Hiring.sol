// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "./Errors.sol";
import "./Events.sol";
import {Registry} from "./Registry.sol";
import {Rules} from "./Rules.sol";
import "./Types.sol";

/// @title Who sits where
/// @dev Nothing here can change a pipeline while it is in the open round, or late.
library Hiring {
    using Rules for Job;
    using Rules for Party;

    function applyTo(Job storage job, uint96 ask) external {
        job.requireRunning();
        Party storage seat = job.parties[msg.sender];
        require(seat.standing < Standing.Barred, Barred(msg.sender));
        require(seat.standing == Standing.Outside, AlreadyInJob(msg.sender));
        bool party = job.isPrincipal(msg.sender) || job.isOnNamedPanel(msg.sender);
        require(!party, PartyToJob(msg.sender));
        require(!job.restricted || job.allowed[msg.sender], NotAllowed(msg.sender));

        Registry.Account memory node = job.registry.account(msg.sender);
        require(node.registered, NotRegistered(msg.sender));
        require(node.role != Role.Validator, WrongRole(msg.sender, node.role));
        require(job.registry.authorized(msg.sender, address(this)), NotAuthorized(msg.sender));
        (uint256 free, uint256 needed) = (node.stake - node.locked, _stakeOfSeat(job));
        require(free >= needed, InsufficientStake(msg.sender, free, needed));
        Rules.requireRange("ask", ask, 0, _highestAsk(job, node.role));

        seat.standing = Standing.Applied;
        seat.role = node.role;
        seat.ask = ask;
        emit Applied(job.id, job.nextEvent(), msg.sender, node.role, ask);
    }

    function withdrawApplication(Job storage job) external {
        // Readers count on a settled job to have no more events.
        require(job.status != Status.Settled, WrongStatus(job.status));
        Party storage seat = job.parties[msg.sender];
        require(seat.standing == Standing.Applied, NotApplicant(msg.sender));
        seat.standing = Standing.Outside;
        emit ApplicationWithdrawn(job.id, job.nextEvent(), msg.sender);
    }

    function hireServers(Job storage job, Hire[] calldata hires) external {
        job.requireValidator();
        job.requireRunning();
        if (job.status == Status.Posted) revert WrongStatus(job.status);
        ++job.staffings;
        emit ServersHired(job.id, job.nextEvent(), hires);
        for (uint256 i = 0; i < hires.length; ++i) {
            (uint8 index, address server) = (hires[i].pipeline, hires[i].server);
            require(index < job.terms.pipelines, NoSuchPipeline(index));
            require(job.pipelines[index].server == address(0), SeatTaken(index));
            job.pipelines[index].server = server;
            job.parties[server].stage = SERVER_STAGE;
            job.parties[server].shareBps = uint16(BPS);
            _hire(job, server, Role.Server, index);
        }
    }

    function requestTrainers(Job storage job, uint8 pipeline) external {
        _requireServer(job, pipeline);
        emit TrainersRequested(job.id, job.nextEvent(), pipeline);
    }

    function staff(Job storage job, LineUp calldata lineUp) external {
        _requireServer(job, lineUp.pipeline);
        require(!job.isBusy(lineUp.pipeline), PipelineBusy(lineUp.pipeline));
        Pipeline storage pipeline = job.pipelines[lineUp.pipeline];
        require(pipeline.size == 0 || pipeline.vacancies != 0, NoVacancy(lineUp.pipeline));
        _checkShape(lineUp, job.terms.maxTrainers);
        ++job.staffings;
        emit Staffed(job.id, job.nextEvent(), lineUp);

        uint256 missing = pipeline.size - pipeline.vacancies;
        pipeline.size = uint8(lineUp.trainers.length);
        pipeline.vacancies = 0;
        for (uint8 stage = 0; stage < lineUp.trainers.length; ++stage) {
            address trainer = lineUp.trainers[stage];
            Party storage seat = job.parties[trainer];
            bool stays = seat.standing == Standing.Seated && seat.pipeline == lineUp.pipeline
                && seat.role == Role.Trainer;
            pipeline.trainers[stage] = trainer;
            seat.stage = stage;
            seat.shareBps = lineUp.sharesBps[stage];
            if (stays) --missing;
            else _hire(job, trainer, Role.Trainer, lineUp.pipeline);
        }
        require(missing == 0, TrainerLeftOut(missing));
    }

    function dismiss(Job storage job, address[] calldata nodes, string calldata reason) external {
        job.requireValidator();
        job.requireRunning();
        Rules.requireWithin(bytes(reason).length, MAX_TEXT_BYTES);
        emit Dismissed(job.id, job.nextEvent(), nodes, reason);
        for (uint256 i = 0; i < nodes.length; ++i) {
            _dismiss(job, nodes[i]);
        }
    }

    function resign(Job storage job) external {
        job.requireRunning();
        Party storage seat = job.parties[msg.sender];
        require(seat.standing == Standing.Seated, NotInJob(msg.sender));
        seat.resigning = job.isWorking(seat) || job.awaitsAudit(seat);
        if (seat.resigning) seat.resignedAt = Rules.fromNow(0);
        emit Resigned(job.id, job.nextEvent(), msg.sender, seat.resigning);
        if (!seat.resigning) _dismiss(job, msg.sender);
    }

    function releaseBond(Job storage job, address node) external {
        job.requireRunning();
        Party storage seat = job.parties[node];
        bool free = seat.standing == Standing.Barred && seat.leftAt != 0 && !seat.isGuilty();
        require(free && !job.awaitsAudit(seat), BondHeld(node));
        require(seat.openAppeals == 0, AppealsOpen(seat.openAppeals));
        Rules.requirePassed(seat.leftAt + job.terms.appealWindow);
        seat.standing = Standing.Released;
        emit BondReleased(job.id, job.nextEvent(), node);
        _release(job, node);
    }

    function announce(Job storage job, string calldata text) external {
        job.requireRunning();
        Rules.requireWithin(bytes(text).length, MAX_TEXT_BYTES);
        Party storage seat = job.parties[msg.sender];
        bool server = seat.standing == Standing.Seated && seat.role == Role.Server;
        require(server || msg.sender == job.validator, CannotAnnounce(msg.sender));
        emit Announced(job.id, job.nextEvent(), msg.sender, text);
    }

    function _hire(Job storage job, address node, Role role, uint8 pipeline) private {
        Party storage seat = job.parties[node];
        require(seat.standing == Standing.Applied, NotApplicant(node));
        require(seat.role == role, WrongRole(node, seat.role));
        require(job.members.length < MAX_SEATS, TooManySeats(MAX_SEATS));
        seat.standing = Standing.Seated;
        seat.pipeline = pipeline;
        seat.memberIndex = uint8(job.members.length);
        seat.bond = job.terms.bond;
        seat.appealBond = uint96(_stakeOfSeat(job) - seat.bond);
        job.members.push(node);
        // The registry is this deployment's own; a bond that cannot be locked must undo the hire.
        // slither-disable-next-line calls-loop
        job.registry.lock(node, _stakeOfSeat(job));
    }

    function _dismiss(Job storage job, address node) private {
        Party storage seat = job.parties[node];
        if (seat.standing == Standing.Applied) {
            seat.standing = Standing.Barred;
            return;
        }
        require(seat.standing == Standing.Seated, NotInJob(node));
        require(!job.isBusy(seat.pipeline), PipelineBusy(seat.pipeline));
        job.vacate(seat);
        if (seat.committedIn != 0) return;

        // It never worked, so there is nothing to appeal. It leaves the members as well, or nodes
        // that fail their probe could use up MAX_SEATS at no cost.
        address last = job.members[job.members.length - 1];
        job.members[seat.memberIndex] = last;
        job.parties[last].memberIndex = seat.memberIndex;
        job.members.pop();
        _release(job, node);
    }

    function _release(Job storage job, address node) private {
        Party storage seat = job.parties[node];
        Transfer memory change = Transfer(node, uint128(seat.bond) + seat.appealBond, 0, 0);
        (seat.bond, seat.appealBond) = (0, 0);
        // The registry is this deployment's own, and releasing a locked bond cannot fail.
        // slither-disable-next-line calls-loop
        job.registry.distribute(Rules.only(change));
    }

    function _requireServer(Job storage job, uint8 pipeline) private view {
        job.requireRunning();
        require(msg.sender == job.pipelines[pipeline].server, NotServer(pipeline));
    }

    function _highestAsk(Job storage job, Role role) private view returns (uint256) {
        uint256 whole = job.terms.pipelineWage;
        uint256 forServer = (whole * job.terms.serverShareBps) / BPS;
        return role == Role.Server ? forServer : whole - forServer;
    }

    /// @dev One appeal's bond is locked from the start, so that a convict can afford it.
    function _stakeOfSeat(Job storage job) private view returns (uint128) {
        return uint128(job.terms.bond) + (job.hasPanel() ? job.terms.appealBond : 0);
    }

    function _checkShape(LineUp calldata lineUp, uint256 most) private pure {
        address[] calldata trainers = lineUp.trainers;
        uint256 size = trainers.length;
        require(
            size != 0 && size <= most && size == lineUp.sharesBps.length,
            BadLineUp(size, lineUp.sharesBps.length, most)
        );
        Rules.requireWithin(lineUp.plan.length, MAX_PLAN_BYTES);
        uint256 total = 0;
        for (uint256 i = 0; i < size; ++i) {
            total += lineUp.sharesBps[i];
            for (uint256 j = 0; j < i; ++j) {
                if (trainers[i] == trainers[j]) revert ListedTwice(trainers[i]);
            }
        }
        require(total <= BPS, BadShares(total));
    }
}
