// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "./Errors.sol";
import "./Events.sol";
import {Registry} from "./Registry.sol";
import {Rules} from "./Rules.sol";
import "./Types.sol";

/// @title Who sits where
/// @dev Nothing here can change a pipeline while it is in the open round.
library Hiring {
    using Rules for Job;

    function applyTo(Job storage job) external {
        job.requireRunning();
        Seat storage seat = job.seats[msg.sender];
        require(seat.standing != Standing.Barred, Barred(msg.sender));
        require(seat.standing == Standing.Outside, AlreadyInJob(msg.sender));
        require(!_isParty(job, msg.sender), PartyToJob(msg.sender));
        require(!job.restricted || job.allowed[msg.sender], NotAllowed(msg.sender));

        Registry.Account memory node = job.registry.account(msg.sender);
        require(node.registered, NotRegistered(msg.sender));
        require(node.role != Role.Validator, WrongRole(msg.sender, node.role));
        uint256 free = node.stake - node.locked;
        require(free >= job.terms.bond, InsufficientStake(msg.sender, free, job.terms.bond));

        seat.standing = Standing.Applied;
        seat.role = node.role;
        emit Applied(job.id, msg.sender, node.role);
    }

    function withdrawApplication(Job storage job) external {
        Seat storage seat = job.seats[msg.sender];
        require(seat.standing == Standing.Applied, NotApplicant(msg.sender));
        seat.standing = Standing.Outside;
        emit ApplicationWithdrawn(job.id, msg.sender);
    }

    function hireServers(Job storage job, Hire[] calldata hires) external {
        job.requireValidator();
        job.requireRunning();
        if (job.status == Status.Posted) revert WrongStatus(job.status);
        emit ServersHired(job.id, hires);
        for (uint256 i = 0; i < hires.length; ++i) {
            (uint8 index, address server) = (hires[i].pipeline, hires[i].server);
            require(index < job.terms.pipelines, NoSuchPipeline(index));
            require(job.pipelines[index].server == address(0), SeatTaken(index));
            job.pipelines[index].server = server;
            job.seats[server].stage = SERVER_STAGE;
            _hire(job, server, Role.Server, index);
        }
    }

    function requestTrainers(Job storage job, uint8 pipeline) external {
        _requireServer(job, pipeline);
        emit TrainersRequested(job.id, pipeline);
    }

    function staff(Job storage job, LineUp calldata lineUp) external {
        _requireServer(job, lineUp.pipeline);
        require(!job.isOpen(lineUp.pipeline), PipelineBusy(lineUp.pipeline));
        _checkShape(lineUp, job.terms.maxTrainers);
        emit Staffed(job.id, lineUp);

        Pipeline storage pipeline = job.pipelines[lineUp.pipeline];
        uint256 missing = pipeline.size - pipeline.vacancies;
        pipeline.size = uint8(lineUp.trainers.length);
        pipeline.vacancies = 0;
        for (uint8 stage = 0; stage < lineUp.trainers.length; ++stage) {
            address trainer = lineUp.trainers[stage];
            Seat storage seat = job.seats[trainer];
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
        emit Dismissed(job.id, nodes, reason);
        for (uint256 i = 0; i < nodes.length; ++i) {
            _dismiss(job, nodes[i]);
        }
    }

    function announce(Job storage job, string calldata text) external {
        job.requireRunning();
        Rules.requireWithin(bytes(text).length, MAX_TEXT_BYTES);
        Seat storage seat = job.seats[msg.sender];
        bool server = seat.standing == Standing.Seated && seat.role == Role.Server;
        require(server || msg.sender == job.terms.validator, CannotAnnounce(msg.sender));
        emit Announced(job.id, msg.sender, text);
    }

    function _hire(Job storage job, address node, Role role, uint8 pipeline) private {
        Seat storage seat = job.seats[node];
        require(seat.standing == Standing.Applied, NotApplicant(node));
        require(seat.role == role, WrongRole(node, seat.role));
        require(job.members.length < MAX_SEATS, TooManySeats(MAX_SEATS));
        seat.standing = Standing.Seated;
        seat.pipeline = pipeline;
        seat.memberIndex = uint8(job.members.length);
        job.members.push(node);
        // The registry is this deployment's own; a bond that cannot be locked must undo the hire.
        // slither-disable-next-line calls-loop
        job.registry.lock(node, job.terms.bond);
    }

    function _dismiss(Job storage job, address node) private {
        Seat storage seat = job.seats[node];
        if (seat.standing == Standing.Applied) {
            seat.standing = Standing.Barred;
            return;
        }
        require(seat.standing == Standing.Seated, NotInJob(node));
        require(!job.isOpen(seat.pipeline), PipelineBusy(seat.pipeline));
        job.vacate(seat);
        if (seat.committedIn != 0) return;

        // It never worked, so there is nothing to appeal. It leaves the members as well, or nodes
        // that fail their probe could use up MAX_SEATS at no cost.
        address last = job.members[job.members.length - 1];
        job.members[seat.memberIndex] = last;
        job.seats[last].memberIndex = seat.memberIndex;
        job.members.pop();
        // The registry is this deployment's own, and releasing a locked bond cannot fail.
        // slither-disable-next-line calls-loop
        job.registry.release(node, job.terms.bond);
    }

    function _requireServer(Job storage job, uint8 pipeline) private view {
        job.requireRunning();
        require(msg.sender == job.pipelines[pipeline].server, NotServer(pipeline));
    }

    function _isParty(Job storage job, address node) private view returns (bool) {
        return node == job.client || node == job.terms.validator
            || job.panelIndex(node) < job.panel.length;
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
