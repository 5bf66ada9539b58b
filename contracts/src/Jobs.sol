// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {IERC20, SafeERC20} from "@openzeppelin/contracts/token/ERC20/utils/SafeERC20.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";
import {Multicall} from "@openzeppelin/contracts/utils/Multicall.sol";

import {Appeals} from "./Appeals.sol";
import "./Errors.sol";
import {Hiring} from "./Hiring.sol";
import {Judging} from "./Judging.sol";
import {Lifecycle} from "./Lifecycle.sol";
import {Panels} from "./Panels.sol";
import {Registry} from "./Registry.sol";
import {Rounds} from "./Rounds.sol";
import {Rules} from "./Rules.sol";
import {Settlement} from "./Settlement.sol";
import "./Types.sol";

/// @title Training jobs and their escrow
/// @notice The one address that a user needs. Its logic is in libraries that are linked at
/// deployment; nothing can be upgraded, and nobody administers it.
/// @dev Safety: its balance in the registry covers the budget of every unsettled job and the bond
/// of every client's open appeal. It calls the token only to collect, before it changes anything.
/// Liveness: every state has a deadline, after which anyone can call `windUp`, `dropLate`,
/// `resolve` or `settle`. Both assume that the chain includes an honest party's transaction within
/// `minTimeout`.
/// `multicall` makes several calls as its sender, all or none. It is not payable, so no payment can
/// be counted twice.
// `IOutlined` reads the tuple of `outline` as a struct.
// slither-disable-next-line missing-inheritance
contract Jobs is EIP712, Multicall {
    using SafeERC20 for IERC20;

    /// @dev What `summary` returns.
    struct Summary {
        address client;
        address validator;
        Status status;
        uint40 deadline;
        uint32 roundsDone;
        uint8 attempt;
        uint64 openPipelines;
        uint32 staffings;
        uint96 budget;
        uint96 reserve;
        uint96 awarded;
        uint96 credit;
        bytes32 model;
        uint32 appealCount;
        uint32 openAppeals;
        uint32 eventCount;
        address[] panel;
        address[] members;
    }

    uint256 public constant VERSION = 2;

    Registry public immutable registry;
    /// @notice The jobs contract that this one follows, whose job numbers it continues; or zero.
    Jobs public immutable previous;

    /// @notice The number of the latest job.
    uint32 public jobCount;
    Network private _network;
    mapping(uint256 id => Job) private _jobs;

    /// @param minTimeout The floor of every deadline, in seconds.
    /// @param panelBond What a validator locks in order to be drawn for panels.
    constructor(Registry registry_, Jobs previous_, uint32 minTimeout, uint96 panelBond)
        EIP712("TDML", "1")
    {
        Rules.requireRange("min_timeout", minTimeout, 1, MAX_TIMEOUT);
        registry = _network.registry = registry_;
        previous = previous_;
        _network.minTimeout = minTimeout;
        _network.panelBond = panelBond;
        IERC20 token = registry_.token();
        if (address(token) != address(0)) {
            token.forceApprove(address(registry_), type(uint256).max);
        }
    }

    /// @notice Post a job, and pay its budget in.
    function post(Posting calldata posting) external payable returns (uint32 id) {
        // Nothing has been read yet, so a token that calls back only posts an earlier job.
        // slither-disable-next-line reentrancy-benign
        Settlement.collect(registry, posting.budget);
        uint32 earlier = address(previous) == address(0) ? 0 : previous.jobCount();
        id = jobCount = 1 + (earlier > jobCount ? earlier : jobCount);
        Job storage job = _jobs[id];
        job.id = id;
        Lifecycle.post(job, _network, posting);
    }

    /// @notice The validator takes the job, and its bond is locked. A standby must do so too.
    function accept(uint256 id) external {
        Lifecycle.accept(_job(id));
    }

    /// @notice The validator or the standby turns the job down, and the client is refunded in full.
    function decline(uint256 id, string calldata reason) external {
        Lifecycle.decline(_job(id), reason);
    }

    /// @notice The validator ends the job early. If seats have committed, it must close first.
    /// @param atOnce It cannot close, and its bond pays those seats.
    function abandon(uint256 id, string calldata reason, bool atOnce) external {
        Lifecycle.abandon(_job(id), reason, atOnce);
    }

    /// @notice The client ends the job early. An open round is finished first.
    function cancel(uint256 id) external {
        Lifecycle.cancel(_job(id));
    }

    /// @notice Anyone ends a job whose deadline has passed. So can a seat that is held too long.
    function windUp(uint256 id) external {
        Lifecycle.windUp(_job(id));
    }

    /// @notice The standby asks the validator for a sign of life, at most once in each attempt.
    function queryValidator(uint256 id) external {
        Lifecycle.queryValidator(_job(id));
    }

    function answerQuery(uint256 id) external {
        Lifecycle.answerQuery(_job(id));
    }

    /// @notice The standby becomes the validator, once that has missed a query or a deadline.
    function takeOver(uint256 id) external {
        Lifecycle.takeOver(_job(id));
    }

    /// @notice Anyone settles an ended job, after its appeal window and its last appeal.
    function settle(uint256 id) external {
        Settlement.settle(_job(id));
    }

    /// @notice A server or trainer offers itself. Whoever hires it locks its bond.
    /// @param ask A server's wage for a round, or a trainer's if it did all of a pipeline's work.
    function applyTo(uint256 id, uint96 ask) external {
        Hiring.applyTo(_job(id), ask);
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

    /// @notice A server fills its pipeline with a whole line-up. Every sitting trainer must stay.
    function staff(uint256 id, LineUp calldata lineUp_) external {
        Hiring.staff(_job(id), lineUp_);
    }

    /// @notice The validator bars applicants, or seats that are not in the open round.
    function dismiss(uint256 id, address[] calldata nodes, string calldata reason) external {
        Hiring.dismiss(_job(id), nodes, reason);
    }

    /// @notice A seat leaves: at once, or when the round that it is in has been audited.
    function resign(uint256 id) external {
        Hiring.resign(_job(id));
    }

    /// @notice Anyone frees the bond of a seat that left, an appeal window later.
    function releaseBond(uint256 id, address node) external {
        Hiring.releaseBond(_job(id), node);
    }

    /// @notice The validator or a server says why the job waits.
    function announce(uint256 id, string calldata text) external {
        Hiring.announce(_job(id), text);
    }

    /// @notice The validator opens the next attempt.
    /// @param secretHash The Keccak-256 of the secret that `closeRound` reveals.
    /// @param pipelines One bit for each pipeline that takes part.
    /// @param staffings The count of hires that the validator has seen, and so checked.
    function openRound(uint256 id, bytes32 secretHash, uint64 pipelines, uint32 staffings)
        external
    {
        Rounds.open(_job(id), secretHash, pipelines, staffings);
    }

    /// @notice Anyone posts signed commitments. A repeat is ignored; a different one from the same
    /// seat convicts it. Those of a pipeline that is late go to its late work.
    function commit(uint256 id, uint32 round, uint8 attempt, SignedCommitment[] calldata signed)
        external
    {
        (Job storage job, bytes32 domain) = (_job(id), _domainSeparatorV4());
        if (signed.length != 0 && job.pipelines[signed[0].pipeline].late) {
            Rounds.commitLate(job, domain, round, attempt, signed);
        } else {
            Rounds.commit(job, domain, round, attempt, signed);
        }
    }

    /// @notice Anyone closes the commitments, once their deadline has passed.
    function sealRound(uint256 id) external {
        Rounds.seal(_job(id));
    }

    /// @notice The validator seals the open attempt, and goes on without some of its pipelines. All
    /// trainers of the others must have committed, and those must be a quorum.
    function declareQuorum(uint256 id, Latecomer[] calldata latecomers) external {
        Rounds.declareQuorum(_job(id), latecomers);
    }

    /// @notice Anyone closes a late pipeline's commitments, once their deadline has passed.
    function sealLate(uint256 id, uint8 pipeline) external {
        Rounds.sealLate(_job(id), pipeline);
    }

    /// @notice The validator closes a pipeline's late work, and the pipeline can take part again.
    function closeLate(
        uint256 id,
        uint8 pipeline,
        bytes32 secret,
        bytes32 report,
        Judgement[] calldata judgements
    ) external {
        Judging.closeLate(_job(id), pipeline, secret, report, judgements);
    }

    /// @notice Anyone ends late work that was not closed in time. The validator's bond pays it.
    function dropLate(uint256 id, uint8 pipeline) external {
        Lifecycle.dropLate(_job(id), pipeline);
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

    /// @notice The validator takes another `judgeTimeout`, up to `rounds + 2` times in a job.
    function extendDeadline(uint256 id) external {
        Judging.extend(_job(id));
    }

    /// @notice The validator closes a sealed attempt.
    /// @param judgements One for each seat of the round, in ascending order of address.
    function closeRound(uint256 id, Outcome calldata outcome, Judgement[] calldata judgements)
        external
    {
        Judging.close(_job(id), outcome, judgements);
    }

    /// @notice A seat or the client appeals. The client pays the appeal bond in.
    /// @param evidence For the panel. It is kept in the event alone.
    function appeal(uint256 id, Decision calldata decision, bytes calldata evidence)
        external
        payable
    {
        Appeals.file(_job(id), decision, evidence);
    }

    /// @notice A member of the panel posts `keccak256(abi.encode(member, ruling, salt))`.
    function commitVote(uint256 id, uint32 appealId, bytes32 hash) external {
        Appeals.commitVote(_job(id), appealId, hash);
    }

    /// @notice It reveals once all have committed, or the time for that is over. The last decides.
    function revealVote(uint256 id, uint32 appealId, Ruling ruling, bytes32 salt) external {
        Appeals.revealVote(_job(id), _network, appealId, ruling, salt);
    }

    /// @notice Anyone draws an appeal's panel, or counts the votes once its hearing has run out.
    function resolve(uint256 id, uint32 appealId) external {
        Appeals.resolve(_job(id), _network, appealId);
    }

    /// @notice A validator offers to sit on the panels that are drawn from these pools.
    function volunteer(bytes32[] calldata pools) external {
        Panels.volunteer(_network, pools);
    }

    /// @notice A volunteer leaves, or anyone removes one that is no longer admitted.
    function leavePanels(address node) external {
        Panels.leave(_network, node);
    }

    function settings()
        external
        view
        returns (uint32 minTimeout, uint96 panelBond, uint32 eventCount, address[] memory listed)
    {
        return (_network.minTimeout, _network.panelBond, _network.eventCount, _network.volunteers);
    }

    /// @notice The pools of a volunteer that `settings` lists.
    function poolsOf(address node) external view returns (bytes32[] memory) {
        return _network.volunteer[node].pools;
    }

    /// @notice The fields of an `Outline`, which would take more code as a struct.
    function outline(uint256 id)
        external
        view
        returns (uint32, Status, address, address, uint40, uint32, uint32, uint40, uint48)
    {
        Job storage job = _jobs[id];
        return (
            job.id,
            job.status,
            job.validator,
            job.terms.validator,
            job.deadline,
            job.serial,
            job.eventCount,
            job.postedAt,
            job.postedBlock
        );
    }

    function summary(uint256 id) external view returns (Summary memory found) {
        Job storage job = _job(id);
        found.client = job.client;
        found.validator = job.validator;
        found.status = job.status;
        found.deadline = job.deadline;
        found.roundsDone = job.roundsDone;
        found.attempt = job.attempt;
        found.openPipelines = job.openPipelines;
        found.staffings = job.staffings;
        found.budget = job.budget;
        found.reserve = Rules.reserve(job);
        found.awarded = job.awarded;
        found.credit = job.credit;
        found.model = job.models[job.roundsDone];
        found.appealCount = job.appealCount;
        found.openAppeals = job.openAppeals;
        found.eventCount = job.eventCount;
        found.panel = job.panel;
        found.members = job.members;
    }

    function terms(uint256 id) external view returns (Terms memory) {
        return _job(id).terms;
    }

    /// @notice A seat, the validator or the standby.
    function party(uint256 id, address node) external view returns (Party memory) {
        return _job(id).parties[node];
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

    /// @return found Empty unless the pipeline is late.
    function lateWork(uint256 id, uint8 pipeline) external view returns (LateWork memory found) {
        Pipeline storage held = _job(id).pipelines[pipeline];
        if (held.late) found = held.lateWork;
    }

    function _job(uint256 id) private view returns (Job storage job) {
        job = _jobs[id];
        require(job.id != 0, NoSuchJob(id));
    }
}
