// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {Jobs} from "../src/Jobs.sol";
import {Registry} from "../src/Registry.sol";
import "../src/Types.sol";
import {PlainToken} from "./PlainToken.sol";

/// @dev The few of forge's cheat codes that these tests use.
interface Vm {
    struct Gas {
        uint64 limit;
        uint64 used;
        uint64 memoryUsed;
        int64 refunded;
        uint64 remaining;
    }

    struct Log {
        bytes32[] topics;
        bytes data;
        address emitter;
    }

    function addr(uint256 key) external pure returns (address);
    function assume(bool condition) external pure;
    function assertEq(uint256 left, uint256 right, string calldata what) external pure;
    function assertLe(uint256 left, uint256 right, string calldata what) external pure;
    function chainId(uint256 id) external;
    function deal(address account, uint256 balance) external;
    function deployCode(string calldata artifact, bytes calldata arguments)
        external
        returns (address);
    function expectPartialRevert(bytes4 selector) external;
    function getBlockNumber() external view returns (uint256);
    function getBlockTimestamp() external view returns (uint256);
    function getRecordedLogs() external returns (Log[] memory);
    function lastCallGas() external view returns (Gas memory);
    function prank(address sender) external;
    function recordLogs() external;
    function roll(uint256 number) external;
    function sign(uint256 key, bytes32 digest) external pure returns (uint8, bytes32, bytes32);
    function warp(uint256 timestamp) external;
}

Vm constant vm = Vm(address(uint160(uint256(keccak256("hevm cheat code")))));

/// @dev A deployment with volunteers for panels, and the calls that every test needs.
abstract contract Harness {
    /// @dev All that a signature is bound to, besides the seat and its work.
    struct Scope {
        uint256 chainId;
        address verifier;
        uint256 job;
        uint32 round;
        uint8 attempt;
        bytes32 model;
    }

    bytes32 internal constant SECRET = "secret";
    bytes32 internal constant SECRET_HASH = keccak256(abi.encode(SECRET));
    bytes32 internal constant LATE_SECRET = "late secret";
    bytes32 internal constant POOL = "pool";
    uint128 internal constant STAKE = 1e9;
    uint96 internal constant PANEL_BOND = 1_000_003;
    uint32 internal constant FLOOR = 50;
    address internal constant CLIENT = address(0xC11E47);
    address internal constant VALIDATOR = address(0x7A11D);
    address internal constant STANDBY = address(0x57A9DB);

    PlainToken internal token;
    Jobs internal jobs;
    Registry internal registry;
    address[] internal judges;
    mapping(address node => uint256) internal keyOf;
    uint256 private keyCount;

    /// @param token_ Zero for ether.
    function _deploy(address token_) internal {
        token = PlainToken(token_);
        registry = Registry(vm.deployCode("Registry.sol:Registry", abi.encode(token_, 1)));
        jobs = Jobs(vm.deployCode("Jobs.sol:Jobs", abi.encode(registry, 0, FLOOR, PANEL_BOND)));
        _fund(CLIENT, 2 ** 120);
        _register(VALIDATOR, Role.Validator);
        _register(STANDBY, Role.Validator);
        for (uint256 i = 0; i < MAX_PANEL; ++i) {
            judges.push(_newNode(Role.Validator));
            vm.prank(judges[i]);
            jobs.volunteer(_pools(1));
        }
        _nextBlock();
    }

    function _fund(address account, uint256 amount) internal {
        if (address(token) == address(0)) return vm.deal(account, amount);
        token.mint(account, amount);
        address[2] memory spenders = [address(registry), address(jobs)];
        for (uint256 i = 0; i < spenders.length; ++i) {
            // Not a typed call, since some tokens return nothing.
            bytes memory approval = abi.encodeCall(token.approve, (spenders[i], 2 ** 200));
            vm.prank(account);
            (bool done,) = address(token).call(approval);
            require(done, "not approved");
        }
    }

    function _newNode(Role role) internal returns (address node) {
        node = vm.addr(++keyCount);
        keyOf[node] = keyCount;
        _register(node, role);
    }

    function _register(address node, Role role) internal {
        _fund(node, 1000 * STAKE);
        vm.prank(node);
        registry.register{value: _ether(STAKE)}(role, "", address(jobs), STAKE);
        if (role == Role.Validator) registry.admit(node);
    }

    function _post(Terms memory terms, uint256 panelSize, uint256 reserve)
        internal
        returns (uint256)
    {
        Posting memory posting = _posting(terms, panelSize, reserve);
        vm.prank(CLIENT);
        return jobs.post{value: _ether(posting.budget)}(posting);
    }

    function _posting(Terms memory terms, uint256 panelSize, uint256 reserve)
        internal
        view
        returns (Posting memory)
    {
        address[] memory panel = new address[](panelSize);
        for (uint256 i = 0; i < panelSize; ++i) {
            panel[i] = judges[i];
        }
        uint96 budget = uint96(terms.rounds * _roundCost(terms) + reserve);
        return Posting(terms, budget, panel, new address[](0), "");
    }

    function _applicant(uint256 job, Role role) internal returns (address node) {
        node = _newNode(role);
        uint96 ask = _highestAsk(job, role);
        vm.prank(node);
        jobs.applyTo(job, ask);
    }

    function _hire(uint256 job, uint8 pipeline, address server) internal {
        Hire[] memory hires = new Hire[](1);
        hires[0] = Hire(pipeline, server);
        vm.prank(VALIDATOR);
        jobs.hireServers(job, hires);
    }

    /// @dev Accepts the job, and fills every pipeline with new nodes.
    function _fill(uint256 job, uint256 stages) internal {
        vm.prank(VALIDATOR);
        jobs.accept(job);
        if (jobs.terms(job).standby != address(0)) {
            vm.prank(STANDBY);
            jobs.accept(job);
        }
        for (uint8 pipeline = 0; pipeline < jobs.terms(job).pipelines; ++pipeline) {
            address server = _applicant(job, Role.Server);
            _hire(job, pipeline, server);
            address[] memory trainers = new address[](stages);
            for (uint256 stage = 0; stage < stages; ++stage) {
                trainers[stage] = _applicant(job, Role.Trainer);
            }
            vm.prank(server);
            jobs.staff(job, _lineUp(pipeline, trainers));
        }
    }

    function _openAll(uint256 job) internal {
        uint64 all = uint64((uint256(1) << jobs.terms(job).pipelines) - 1);
        uint32 staffings = jobs.summary(job).staffings;
        vm.prank(VALIDATOR);
        jobs.openRound(job, SECRET_HASH, all, staffings);
    }

    function _deliver(uint256 job, uint8 pipeline) internal {
        Scope memory scope = _scopeOf(job, pipeline);
        (address server, address[] memory trainers) = jobs.lineUp(job, pipeline);
        SignedCommitment[] memory signed = new SignedCommitment[](trainers.length);
        for (uint8 stage = 0; stage < trainers.length; ++stage) {
            signed[stage] = _sign(scope, trainers[stage], pipeline, stage, "update")[0];
        }
        vm.prank(server);
        jobs.commit(job, scope.round, scope.attempt, signed);
    }

    function _close(uint256 job, Judgement[] memory judgements) internal {
        vm.prank(VALIDATOR);
        jobs.closeRound(job, _outcome(), judgements);
    }

    function _leaveBehind(uint256 job, uint256 pipelines) internal {
        Latecomer[] memory latecomers = _latecomers(pipelines);
        vm.prank(VALIDATOR);
        jobs.declareQuorum(job, latecomers);
    }

    function _closeLate(uint256 job, uint8 pipeline, Verdict verdict) internal {
        Judgement[] memory judgements = _judgementsOf(job, uint256(1) << pipeline, verdict);
        vm.prank(VALIDATOR);
        jobs.closeLate(job, pipeline, LATE_SECRET, "report", judgements);
    }

    function _playRound(uint256 job, Verdict verdict) internal {
        _commitAll(job);
        _close(job, _judgements(job, verdict));
    }

    function _commitAll(uint256 job) internal {
        _openAll(job);
        for (uint8 pipeline = 0; pipeline < jobs.terms(job).pipelines; ++pipeline) {
            _deliver(job, pipeline);
        }
    }

    function _passDeadline(uint256 job) internal {
        _pass(jobs.summary(job).deadline);
    }

    function _pass(uint256 deadline) internal {
        if (vm.getBlockTimestamp() <= deadline) vm.warp(deadline + 1);
    }

    function _nextBlock() internal {
        vm.roll(vm.getBlockNumber() + 1);
    }

    /// @dev The value of a call that pays `amount`.
    function _ether(uint256 amount) internal view returns (uint256) {
        return address(token) == address(0) ? amount : 0;
    }

    function _holdings(address account) internal view returns (uint256) {
        return address(token) == address(0) ? account.balance : token.balanceOf(account);
    }

    function _highestAsk(uint256 job, Role role) internal view returns (uint96) {
        Terms memory terms = jobs.terms(job);
        uint96 forServer = uint96((uint256(terms.pipelineWage) * terms.serverShareBps) / BPS);
        return role == Role.Server ? forServer : terms.pipelineWage - forServer;
    }

    function _scope(uint256 job) internal view returns (Scope memory) {
        Jobs.Summary memory found = jobs.summary(job);
        return
            Scope(
                block.chainid, address(jobs), job, found.roundsDone + 1, found.attempt, found.model
            );
    }

    /// @dev That of a pipeline's late work, if it has any.
    function _scopeOf(uint256 job, uint8 pipeline) internal view returns (Scope memory) {
        LateWork memory late = jobs.lateWork(job, pipeline);
        if (late.serial == 0) return _scope(job);
        return Scope(block.chainid, address(jobs), job, late.round, late.attempt, late.model);
    }

    /// @dev Written out from EIP-712, sharing nothing with the contracts' own hashing.
    function _sign(Scope memory scope, address node, uint8 pipeline, uint8 stage, bytes32 update)
        internal
        view
        returns (SignedCommitment[] memory one)
    {
        one = new SignedCommitment[](1);
        SignedCommitment memory signed = one[0];
        (signed.pipeline, signed.stage, signed.update) = (pipeline, stage, update);
        bytes32 digest = keccak256(bytes.concat("\x19\x01", _domain(scope), _body(scope, signed)));
        (signed.v, signed.r, signed.s) = vm.sign(keyOf[node], digest);
    }

    /// @dev The same verdict for each seat of the open round, in ascending order of address.
    function _judgements(uint256 job, Verdict verdict) internal view returns (Judgement[] memory) {
        return _judgementsOf(job, jobs.summary(job).openPipelines, verdict);
    }

    function _judgementsOf(uint256 job, uint256 pipelines, Verdict verdict)
        internal
        view
        returns (Judgement[] memory sorted)
    {
        Jobs.Summary memory found = jobs.summary(job);
        address[] memory seats = new address[](found.members.length);
        uint256 count = 0;
        for (uint256 i = 0; i < found.members.length; ++i) {
            address member = found.members[i];
            Party memory seat = jobs.party(job, member);
            if (seat.standing != Standing.Seated) continue;
            if ((pipelines >> seat.pipeline) & 1 == 0) continue;
            uint256 place = count++;
            for (; place > 0 && seats[place - 1] > member; --place) {
                seats[place] = seats[place - 1];
            }
            seats[place] = member;
        }
        sorted = new Judgement[](count);
        for (uint256 i = 0; i < count; ++i) {
            sorted[i] = Judgement(seats[i], verdict, 0, uint16(BPS));
        }
    }

    function _lineUp(uint8 pipeline, address[] memory trainers)
        internal
        pure
        returns (LineUp memory)
    {
        uint16[] memory shares = new uint16[](trainers.length);
        for (uint256 stage = 0; stage < shares.length; ++stage) {
            shares[stage] = uint16(BPS / shares.length);
        }
        shares[0] += uint16(BPS % shares.length);
        return LineUp(pipeline, trainers, shares, "");
    }

    function _latecomers(uint256 pipelines) internal pure returns (Latecomer[] memory all) {
        uint256 count = 0;
        for (uint256 rest = pipelines; rest != 0; rest >>= 1) {
            count += rest & 1;
        }
        all = new Latecomer[](count);
        for (uint8 index = 0; count != 0; ++index) {
            if ((pipelines >> index) & 1 == 0) continue;
            all[--count] = Latecomer(index, keccak256(abi.encode(LATE_SECRET)));
        }
    }

    function _outcome() internal pure returns (Outcome memory) {
        return Outcome(SECRET, "model", "report", true, 0, true, 0, address(0));
    }

    /// @dev `POOL` comes last, where a draw takes longest to find it.
    function _pools(uint256 count) internal pure returns (bytes32[] memory pools) {
        pools = new bytes32[](count);
        pools[count - 1] = POOL;
    }

    function _ballot(address member, Ruling ruling) internal pure returns (bytes32) {
        return keccak256(abi.encode(member, ruling, SECRET));
    }

    function _terms(uint32 rounds, uint8 pipelines) internal pure returns (Terms memory terms) {
        terms.validator = VALIDATOR;
        terms.model = "first model";
        (terms.rounds, terms.pipelines, terms.maxTrainers) = (rounds, pipelines, 32);
        (terms.validatorFee, terms.pipelineWage, terms.serverShareBps) = (501, 10_007, 1_000);
        (terms.bond, terms.validatorBond) = (1e8, 11e7);
        (terms.panelFee, terms.appealBond, terms.maxAttempts) = (3_001, 22_003, 2);
        (terms.hireTimeout, terms.roundTimeout, terms.judgeTimeout) = (1_000, 100, 1_000);
        (terms.challengeTimeout, terms.appealWindow, terms.hearingTimeout) = (50, 400, 500);
    }

    function _roundCost(Terms memory terms) internal pure returns (uint256) {
        uint256 wages = uint256(terms.pipelines) * terms.pipelineWage;
        return wages + terms.validatorFee + terms.standbyFee;
    }

    function _domain(Scope memory scope) private pure returns (bytes32) {
        bytes32 kind = keccak256(
            "EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
        );
        return keccak256(
            abi.encode(kind, keccak256("TDML"), keccak256("1"), scope.chainId, scope.verifier)
        );
    }

    function _body(Scope memory scope, SignedCommitment memory signed)
        private
        pure
        returns (bytes32)
    {
        bytes32 kind = keccak256(
            "Commitment(uint256 job,uint32 round,uint8 attempt,uint8 pipeline,uint8 stage,"
            "bytes32 model,bytes32 update,bytes32 trace)"
        );
        bytes memory head = abi.encode(kind, scope.job, scope.round, scope.attempt);
        return keccak256(
            bytes.concat(
                head,
                abi.encode(signed.pipeline, signed.stage, scope.model, signed.update, signed.trace)
            )
        );
    }
}
