// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";

import {Appeals} from "./Appeals.sol";
import "./Errors.sol";
import {Hiring} from "./Hiring.sol";
import {Judging} from "./Judging.sol";
import {Lifecycle} from "./Lifecycle.sol";
import {Registry} from "./Registry.sol";
import {Rounds} from "./Rounds.sol";
import "./Types.sol";

/// @title Training jobs and their escrow
/// @notice The one address that a user needs. Its logic is in libraries that are linked at
/// deployment; nothing can be upgraded, and nobody administers it.
/// @dev Safety: its ether covers the budget of every unsettled job and the bond of every open
/// appeal, and it calls nobody but its own registry. Liveness: every state has a deadline, after
/// which anyone can call `windUp`, `resolve` or `settle`. Both assume that the chain includes an
/// honest party's transaction within the job's timeouts.
contract Jobs is EIP712 {
    /// @dev What `summary` returns.
    struct Summary {
        address client;
        Status status;
        uint40 deadline;
        uint32 roundsDone;
        uint8 attempt;
        uint64 openPipelines;
        uint96 budget;
        uint96 reserve;
        bytes32 model;
        uint32 appealCount;
        uint32 openAppeals;
        bool validatorConvicted;
        bool feesForfeited;
        address[] panel;
        address[] members;
    }

    uint256 public constant VERSION = 1;

    Registry public immutable registry;
    /// @notice No event of this deployment is older.
    uint256 public immutable firstBlock;

    uint32 public jobCount;
    mapping(uint256 id => Job) private _jobs;

    constructor() EIP712("TDML", "1") {
        registry = new Registry(msg.sender);
        firstBlock = block.number;
    }

    /// @notice Post a job. The value sent is its budget.
    /// @param allow Who may be hired; empty for anyone.
    /// @param notice Kept in the event alone.
    function post(
        Terms calldata terms_,
        address[] calldata panel,
        address[] calldata allow,
        bytes calldata notice
    ) external payable returns (uint32 id) {
        id = ++jobCount;
        Job storage job = _jobs[id];
        job.id = id;
        job.registry = registry;
        Lifecycle.post(job, terms_, panel, allow, notice);
    }

    /// @notice The validator takes the job, and its bond is locked.
    function accept(uint256 id) external {
        Lifecycle.accept(_job(id));
    }

    /// @notice The validator turns the job down, and the client is refunded in full.
    function decline(uint256 id, string calldata reason) external {
        Lifecycle.decline(_job(id), reason);
    }

    /// @notice The validator ends the job early.
    function abandon(uint256 id, string calldata reason) external {
        Lifecycle.abandon(_job(id), reason);
    }

    /// @notice The client ends the job early.
    function cancel(uint256 id) external {
        Lifecycle.cancel(_job(id));
    }

    /// @notice Anyone ends a job whose deadline has passed.
    function windUp(uint256 id) external {
        Lifecycle.windUp(_job(id));
    }

    /// @notice Anyone settles an ended job, after its appeal window and its last appeal.
    function settle(uint256 id) external {
        Lifecycle.settle(_job(id));
    }

    /// @notice A server or trainer offers itself. Whoever hires it locks its bond.
    function applyTo(uint256 id) external {
        Hiring.applyTo(_job(id));
    }

    function withdrawApplication(uint256 id) external {
        Hiring.withdrawApplication(_job(id));
    }

    /// @notice The validator seats applicants in pipelines that have no server.
    function hireServers(uint256 id, Hire[] calldata hires) external {
        Hiring.hireServers(_job(id), hires);
    }

    /// @notice A server advertises for trainers.
    function requestTrainers(uint256 id, uint8 pipeline) external {
        Hiring.requestTrainers(_job(id), pipeline);
    }

    /// @notice A server sets its pipeline's whole line-up. Every sitting trainer must stay.
    function staff(uint256 id, LineUp calldata lineUp_) external {
        Hiring.staff(_job(id), lineUp_);
    }

    /// @notice The validator bars applicants, or seats that are not in the open round.
    function dismiss(uint256 id, address[] calldata nodes, string calldata reason) external {
        Hiring.dismiss(_job(id), nodes, reason);
    }

    /// @notice The validator or a server says why the job waits.
    function announce(uint256 id, string calldata text) external {
        Hiring.announce(_job(id), text);
    }

    /// @notice The validator opens the next attempt.
    /// @param secretHash The Keccak-256 of the secret that `closeRound` reveals.
    /// @param pipelines One bit for each pipeline that takes part.
    function openRound(uint256 id, bytes32 secretHash, uint64 pipelines) external {
        Rounds.open(_job(id), secretHash, pipelines);
    }

    /// @notice Anyone posts signed commitments. A repeat is ignored; a different one from the same
    /// seat convicts it.
    function commit(uint256 id, uint32 round, uint8 attempt, SignedCommitment[] calldata signed)
        external
    {
        Rounds.commit(_job(id), _domainSeparatorV4(), round, attempt, signed);
    }

    /// @notice Anyone closes the commitments, once their deadline has passed.
    function sealRound(uint256 id) external {
        Rounds.seal(_job(id));
    }

    /// @notice The validator demands that a seat open segments of its trace.
    /// @param segments A bitmap: segment 0 is the lowest bit of the first byte.
    function challenge(uint256 id, address holder, bytes calldata segments) external {
        Judging.challenge(_job(id), holder, segments);
    }

    /// @notice A challenged seat posts the digest of what it sent the validator.
    function answer(uint256 id, bytes32 digest) external {
        Judging.answer(_job(id), digest);
    }

    /// @notice The validator closes a sealed attempt.
    /// @param judgements One for each seat of the round, in ascending order of address.
    function closeRound(uint256 id, Outcome calldata outcome, Judgement[] calldata judgements)
        external
    {
        Judging.close(_job(id), outcome, judgements);
    }

    /// @notice A seat or the client appeals. The value sent is the appeal bond.
    /// @param subject The seat whose verdict is disputed, or zero for the aggregate.
    function appeal(uint256 id, uint32 round, uint8 attempt, address subject) external payable {
        Appeals.file(_job(id), round, attempt, subject);
    }

    /// @notice A member of the panel votes. The vote that makes a majority decides.
    function vote(uint256 id, uint32 appealId, Ruling ruling) external {
        Appeals.vote(_job(id), appealId, ruling);
    }

    /// @notice Anyone closes an appeal whose hearing has run out.
    function resolve(uint256 id, uint32 appealId) external {
        Appeals.resolve(_job(id), appealId);
    }

    function summary(uint256 id) external view returns (Summary memory found) {
        Job storage job = _job(id);
        found.client = job.client;
        found.status = job.status;
        found.deadline = job.deadline;
        found.roundsDone = job.roundsDone;
        found.attempt = job.attempt;
        found.openPipelines = job.openPipelines;
        found.budget = job.budget;
        found.reserve = job.reserve;
        found.model = job.model;
        found.appealCount = job.appealCount;
        found.openAppeals = job.openAppeals;
        found.validatorConvicted = job.validatorConvicted;
        found.feesForfeited = job.feesForfeited;
        found.panel = job.panel;
        found.members = job.members;
    }

    function terms(uint256 id) external view returns (Terms memory) {
        return _job(id).terms;
    }

    function seat(uint256 id, address node) external view returns (Seat memory) {
        return _job(id).seats[node];
    }

    function hearing(uint256 id, uint32 appealId) external view returns (Appeal memory) {
        return _job(id).appeals[appealId];
    }

    /// @return server Zero for a vacancy.
    /// @return trainers In stage order, with zero for a vacancy.
    function lineUp(uint256 id, uint8 pipeline)
        external
        view
        returns (address server, address[] memory trainers)
    {
        Pipeline storage found = _job(id).pipelines[pipeline];
        server = found.server;
        trainers = new address[](found.size);
        for (uint256 stage = 0; stage < trainers.length; ++stage) {
            trainers[stage] = found.trainers[stage];
        }
    }

    function _job(uint256 id) private view returns (Job storage job) {
        job = _jobs[id];
        require(job.client != address(0), NoSuchJob(id));
    }
}
