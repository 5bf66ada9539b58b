// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {Errors} from "@openzeppelin/contracts/utils/Errors.sol";
import {ReentrancyGuard} from "@openzeppelin/contracts/utils/ReentrancyGuard.sol";

import "../src/Errors.sol";
import {Jobs} from "../src/Jobs.sol";
import {Registry} from "../src/Registry.sol";
import "../src/Types.sol";
import {Harness, vm} from "./Harness.sol";
import {PlainToken} from "./PlainToken.sol";

/// @dev A payee that refuses its ether, or calls back for more.
contract HostilePayee {
    Registry private immutable registry;
    bool private immutable refuses;

    constructor(Registry registry_, bool refuses_) {
        (registry, refuses) = (registry_, refuses_);
    }

    receive() external payable {
        require(!refuses);
        try registry.withdraw(payable(this)) {} catch {}
    }
}

/// @dev It can take a fee, be paused, or make one call in the payer's name as it transfers.
contract HostileToken is PlainToken {
    error Paused();

    uint256 public fee;
    bool public paused;
    bytes public refusal;
    address private target;
    bytes private data;

    function configure(uint256 fee_, bool paused_) external {
        (fee, paused) = (fee_, paused_);
    }

    function callOnTransfer(address target_, bytes calldata data_) external {
        (target, data) = (target_, data_);
    }

    function _update(address from, address to, uint256 amount) internal override {
        require(!paused, Paused());
        if (fee != 0) super._update(from, address(0), fee);
        super._update(from, to, amount - fee);
        address callee = target;
        if (callee == address(0)) return;
        target = address(0);
        vm.prank(from == callee ? to : from);
        (bool done, bytes memory why) = callee.call(data);
        if (!done) refusal = why;
    }
}

/// @dev Like Tether, it returns nothing from a transfer or an approval.
contract SilentToken {
    mapping(address => uint256) public balanceOf;
    mapping(address => mapping(address => uint256)) private allowance;

    function mint(address to, uint256 amount) external {
        balanceOf[to] += amount;
    }

    function approve(address spender, uint256 amount) external {
        allowance[msg.sender][spender] = amount;
    }

    function transfer(address to, uint256 amount) external {
        balanceOf[msg.sender] -= amount;
        balanceOf[to] += amount;
    }

    function transferFrom(address from, address to, uint256 amount) external {
        allowance[from][msg.sender] -= amount;
        balanceOf[from] -= amount;
        balanceOf[to] += amount;
    }
}

contract HostileTest is Harness {
    address private constant THIEF = address(0x7E1EF);

    function test_ATokenThatTakesAFeeIsRefused() external {
        HostileToken hostile = _deployHostile();
        hostile.configure(1, false);
        vm.expectPartialRevert(WrongAmount.selector);
        vm.prank(VALIDATOR);
        registry.stake(100);

        // A gift to the jobs contract would hide the fee of the first of its two transfers.
        hostile.mint(address(jobs), 100);
        Posting memory posting = _posting(_terms(1, 1), 0, 0);
        vm.expectPartialRevert(WrongAmount.selector);
        vm.prank(CLIENT);
        jobs.post(posting);
    }

    function test_ATokenCannotMakeOnePaymentCountTwice() external {
        HostileToken hostile = _deployHostile();
        bytes[3] memory calls = [
            abi.encodeCall(Registry.stake, (100)),
            abi.encodeCall(Registry.deposit, (100)),
            abi.encodeCall(Registry.withdraw, (payable(VALIDATOR)))
        ];
        for (uint256 i = 0; i < 2 * calls.length; ++i) {
            vm.prank(VALIDATOR);
            registry.unstake(100);
            uint256 before = _worth(VALIDATOR);
            hostile.callOnTransfer(address(registry), calls[i / 2]);
            vm.prank(VALIDATOR);
            if (i % 2 == 0) registry.stake(100);
            else registry.withdraw(payable(VALIDATOR));
            bytes4 expected = ReentrancyGuard.ReentrancyGuardReentrantCall.selector;
            require(bytes4(hostile.refusal()) == expected, "the second call was not refused");
            vm.assertEq(_worth(VALIDATOR), before, "its money");
        }
    }

    function test_AJobPostedFromInsideAPaymentIsPaidForToo() external {
        HostileToken hostile = _deployHostile();
        Posting memory posting = _posting(_terms(1, 1), 0, 0);
        uint256 before = hostile.balanceOf(CLIENT);
        hostile.callOnTransfer(address(jobs), abi.encodeCall(Jobs.post, (posting)));
        vm.prank(CLIENT);
        vm.assertEq(jobs.post(posting), 2, "the job's number");
        vm.assertEq(before - hostile.balanceOf(CLIENT), 2 * posting.budget, "paid");
        vm.assertEq(registry.account(address(jobs)).balance, 2 * posting.budget, "escrow");
    }

    function test_APausedTokenStopsNoRoundSeatsAppealOrSettlement() external {
        HostileToken hostile = _deployHostile();
        uint256 job = _post(_terms(1, 1), 1, 0);
        _fill(job, 1);
        (address server, address[] memory trainers) = jobs.lineUp(job, 0);
        hostile.configure(0, true);
        _playRound(job, Verdict.Fraud);
        vm.prank(trainers[0]);
        jobs.appeal(job, Decision(1, 1, trainers[0]), "");
        vm.warp(vm.getBlockTimestamp() + 1 days);
        jobs.resolve(job, 1);
        jobs.settle(job);
        vm.assertEq(registry.burnt(), jobs.terms(job).bond, "the server's bond");
        vm.assertEq(registry.account(server).locked, 0, "locked");

        vm.expectPartialRevert(HostileToken.Paused.selector);
        vm.prank(trainers[0]);
        registry.withdraw(payable(THIEF));
        hostile.configure(0, false);
        vm.prank(trainers[0]);
        registry.withdraw(payable(THIEF));
        vm.assertEq(hostile.balanceOf(THIEF), _highestAsk(job, Role.Trainer), "the wage");
    }

    function test_ATokenThatReturnsNothingWorks() external {
        _deploy(address(new SilentToken()));
        uint256 job = _post(_terms(1, 1), 0, 0);
        _fill(job, 1);
        _playRound(job, Verdict.Accepted);
        vm.prank(VALIDATOR);
        registry.withdraw(payable(THIEF));
        vm.assertEq(_holdings(THIEF), jobs.terms(job).validatorFee, "the fee");
    }

    function test_ADeploymentTakesItsOwnCurrencyAndTheExactAmount() external {
        _deploy(address(0));
        vm.expectPartialRevert(WrongAmount.selector);
        registry.deposit{value: 1}(2);
        delete judges;
        _deployHostile();
        vm.expectPartialRevert(EtherNotAccepted.selector);
        registry.deposit{value: 1}(1);
    }

    function testFuzz_AHostilePayeeHarmsNobody(bool refuses, uint24 amount) external {
        _deploy(address(0));
        address payable payee = payable(new HostilePayee(registry, refuses));
        uint128 due = uint128(amount) + 1;
        _register(payee, Role.Server);
        vm.prank(payee);
        registry.unstake(due);

        uint256 pool = address(registry).balance;
        if (refuses) vm.expectPartialRevert(Errors.FailedCall.selector);
        vm.prank(payee);
        registry.withdraw(payee);
        vm.assertEq(pool - address(registry).balance, refuses ? 0 : due, "taken");
        vm.assertEq(registry.account(payee).balance, refuses ? due : 0, "left");
    }

    /// @dev The judge has authorized it, and the validator has not. Both have bonds in `jobs`.
    function testFuzz_AHostileContractReachesOnlyWhatItWasLent(uint16[3][3] memory moves) external {
        _deploy(address(0));
        _fill(_post(_terms(1, 1), 0, 0), 1);
        vm.prank(judges[0]);
        registry.authorize(THIEF, true);
        vm.prank(THIEF);
        registry.lock(judges[0], 100);
        _expectRefusal(abi.encodeCall(Registry.lock, (VALIDATOR, 1)), NotAuthorized.selector);
        _expectRefusal(abi.encodeCall(Registry.revoke, (VALIDATOR)), NotOwner.selector);
        _expectRefusal(
            abi.encodeCall(Registry.lock, (judges[0], STAKE)), InsufficientStake.selector
        );

        address[5] memory accounts = [judges[0], THIEF, address(0), VALIDATOR, address(jobs)];
        uint256 escrow = registry.account(address(jobs)).balance;
        Transfer[] memory transfers = new Transfer[](moves.length);
        for (uint256 i = 0; i < moves.length; ++i) {
            (uint16 who, uint16 unlocked) = (moves[i][0] % 5, moves[i][1] % 64);
            // Most that unlock another's bond would only be refused, and try nothing else.
            if (who != 0 && moves[i][0] % 4 != 0) unlocked = 0;
            transfers[i] = Transfer(accounts[who], unlocked / 4, unlocked, moves[i][2] % 16);
        }
        vm.prank(THIEF);
        try registry.distribute(transfers) {} catch {}

        vm.assertLe(_worth(THIEF) + registry.burnt(), 100, "what it took");
        vm.assertLe(STAKE - 100, registry.account(judges[0]).stake, "the lender's stake");
        vm.assertLe(PANEL_BOND, registry.account(judges[0]).locked, "the lender's other bond");
        vm.assertEq(registry.account(VALIDATOR).stake, STAKE, "another's stake");
        vm.assertEq(registry.account(VALIDATOR).locked, jobs.terms(1).validatorBond, "its bond");
        vm.assertLe(escrow, registry.account(address(jobs)).balance, "escrow");
    }

    function _deployHostile() private returns (HostileToken hostile) {
        hostile = new HostileToken();
        _deploy(address(hostile));
    }

    function _expectRefusal(bytes memory data, bytes4 error) private {
        vm.prank(THIEF);
        (, bytes memory why) = address(registry).call(data);
        require(bytes4(why) == error, "not refused for that reason");
    }

    function _worth(address party) private view returns (uint256) {
        Registry.Account memory account = registry.account(party);
        return _holdings(party) + account.stake + account.balance;
    }
}
