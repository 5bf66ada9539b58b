// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {Jobs} from "../src/Jobs.sol";
import {Registry} from "../src/Registry.sol";
import "../src/Types.sol";

/// @dev The few of forge's cheat codes that these tests use.
interface Vm {
    struct Gas {
        uint64 limit;
        uint64 used;
        uint64 memoryUsed;
        int64 refunded;
        uint64 remaining;
    }

    function addr(uint256 key) external pure returns (address);
    function assume(bool condition) external pure;
    function assertEq(uint256 left, uint256 right, string calldata what) external pure;
    function assertLe(uint256 left, uint256 right, string calldata what) external pure;
    function chainId(uint256 id) external;
    function deal(address account, uint256 balance) external;
    function deployCode(string calldata artifact) external returns (address);
    function expectPartialRevert(bytes4 selector) external;
    function getBlockTimestamp() external view returns (uint256);
    function lastCallGas() external view returns (Gas memory);
    function prank(address sender) external;
    function sign(uint256 key, bytes32 digest) external pure returns (uint8, bytes32, bytes32);
    function warp(uint256 timestamp) external;
}

/// @dev A deployment with admitted judges, and the calls that every test needs.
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

    Vm internal constant vm = Vm(address(uint160(uint256(keccak256("hevm cheat code")))));
    bytes32 internal constant SECRET = "secret";
    bytes32 internal constant SECRET_HASH = keccak256(abi.encode(SECRET));
    uint256 internal constant STAKE = 1 ether;
    address internal constant CLIENT = address(0xC11E47);
    address internal constant VALIDATOR = address(0x7A11D);

    Jobs internal jobs;
    Registry internal registry;
    address[] internal judges;
    mapping(address node => uint256) internal keyOf;
    uint256 private keyCount;

    function _deploy() internal {
        jobs = Jobs(vm.deployCode("Jobs.sol:Jobs"));
        registry = jobs.registry();
        vm.deal(CLIENT, 2 ** 120);
        _register(VALIDATOR, Role.Validator);
        for (uint256 i = 0; i < MAX_PANEL; ++i) {
            judges.push(_newNode(Role.Validator));
        }
    }

    function _newNode(Role role) internal returns (address node) {
        node = vm.addr(++keyCount);
        keyOf[node] = keyCount;
        _register(node, role);
    }

    function _register(address node, Role role) internal {
        vm.deal(node, 100 * STAKE);
        vm.prank(node);
        registry.register{value: STAKE}(role, "");
        if (role != Role.Validator) return;
        vm.prank(registry.owner());
        registry.admit(node);
    }

    function _post(Terms memory terms, uint256 panelSize, uint256 reserve)
        internal
        returns (uint256)
    {
        address[] memory panel = new address[](panelSize);
        for (uint256 i = 0; i < panelSize; ++i) {
            panel[i] = judges[i];
        }
        vm.prank(CLIENT);
        return jobs.post{value: terms.rounds * _roundCost(terms) + reserve}(
            terms, panel, new address[](0), ""
        );
    }

    function _applicant(uint256 job, Role role) internal returns (address node) {
        node = _newNode(role);
        vm.prank(node);
        jobs.applyTo(job);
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
        vm.prank(VALIDATOR);
        jobs.openRound(job, SECRET_HASH, all);
    }

    function _deliver(uint256 job, uint8 pipeline) internal {
        Scope memory scope = _scope(job);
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
        jobs.closeRound(job, Outcome(SECRET, "model", "report", true, 0), judgements);
    }

    function _passDeadline(uint256 job) internal {
        uint256 deadline = jobs.summary(job).deadline;
        if (vm.getBlockTimestamp() <= deadline) vm.warp(deadline + 1);
    }

    function _scope(uint256 job) internal view returns (Scope memory) {
        Jobs.Summary memory found = jobs.summary(job);
        return
            Scope(
                block.chainid, address(jobs), job, found.roundsDone + 1, found.attempt, found.model
            );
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
    function _judgements(uint256 job, Verdict verdict)
        internal
        view
        returns (Judgement[] memory sorted)
    {
        Jobs.Summary memory found = jobs.summary(job);
        address[] memory seats = new address[](found.members.length);
        uint256 count = 0;
        for (uint256 i = 0; i < found.members.length; ++i) {
            address member = found.members[i];
            Seat memory seat = jobs.seat(job, member);
            if (seat.standing != Standing.Seated) continue;
            if ((found.openPipelines >> seat.pipeline) & 1 == 0) continue;
            uint256 place = count++;
            for (; place > 0 && seats[place - 1] > member; --place) {
                seats[place] = seats[place - 1];
            }
            seats[place] = member;
        }
        sorted = new Judgement[](count);
        for (uint256 i = 0; i < count; ++i) {
            sorted[i] = Judgement(seats[i], verdict, 0);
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

    function _terms(uint32 rounds, uint8 pipelines) internal pure returns (Terms memory terms) {
        terms.validator = VALIDATOR;
        terms.model = "first model";
        (terms.rounds, terms.pipelines, terms.maxTrainers) = (rounds, pipelines, 32);
        (terms.validatorFee, terms.pipelineWage, terms.serverShareBps) = (501, 10_007, 1_000);
        (terms.bond, terms.validatorBond) = (0.1 ether, 0.11 ether);
        (terms.panelFee, terms.appealBond, terms.maxAttempts) = (3_001, 907, 2);
        (terms.hireTimeout, terms.roundTimeout, terms.judgeTimeout) = (1_000, 100, 1_000);
        (terms.challengeTimeout, terms.appealWindow, terms.hearingTimeout) = (50, 400, 500);
    }

    function _roundCost(Terms memory terms) internal pure returns (uint256) {
        return terms.validatorFee + uint256(terms.pipelines) * terms.pipelineWage;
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
