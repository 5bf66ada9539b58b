// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {Address} from "@openzeppelin/contracts/utils/Address.sol";
import {SafeCast} from "@openzeppelin/contracts/utils/math/SafeCast.sol";

import "./Errors.sol";
import "./Events.sol";
import "./Types.sol";

/// @title Nodes, their stake, and everyone's balance
/// @notice Ether leaves only by `withdraw`, or by being burnt. The owner admits validators and has
/// no other power.
/// @dev Its ether equals the sum of all stakes and balances.
contract Registry {
    using SafeCast for uint256;

    struct Account {
        uint128 stake; // Free and locked together.
        uint128 locked;
        uint128 balance;
        bool registered;
        bool admitted;
        Role role;
    }

    address payable public constant BURN_ADDRESS = payable(address(0xdEaD));

    address public immutable owner;
    address public immutable jobs;

    mapping(address node => Account) private _accounts;

    modifier onlyJobs() {
        require(msg.sender == jobs, NotJobs(jobs));
        _;
    }

    // The jobs contract passes its own caller, which cannot be the zero address.
    // slither-disable-next-line missing-zero-check
    constructor(address owner_) {
        owner = owner_;
        jobs = msg.sender;
    }

    /// @notice Join, or replace the listing. Any value sent is added to the stake.
    /// @param listing How to reach the node, and what it offers. It is kept in the event alone.
    function register(Role role, bytes calldata listing) external payable {
        require(listing.length <= MAX_LISTING_BYTES, TooLong(listing.length, MAX_LISTING_BYTES));
        Account storage node = _accounts[msg.sender];
        require(role == node.role || node.locked == 0, RoleInUse(node.locked));
        node.registered = true;
        node.role = role;
        emit Registered(msg.sender, role, listing);
        stake();
    }

    /// @notice Move free stake to the balance.
    function unstake(uint128 amount) external {
        Account storage node = _accounts[msg.sender];
        _requireFree(msg.sender, amount);
        node.stake -= amount;
        node.balance += amount;
        _report(msg.sender);
    }

    /// @notice Send the caller's whole balance to `to`.
    function withdraw(address payable to) external {
        require(to != address(0), ZeroAddress());
        uint256 amount = _accounts[msg.sender].balance;
        require(amount != 0, NothingToWithdraw());
        _accounts[msg.sender].balance = 0;
        _report(msg.sender);
        emit Withdrawn(msg.sender, to, amount);
        Address.sendValue(to, amount);
    }

    /// @notice Let `node` be a job's validator or sit on its panel.
    function admit(address node) external {
        require(msg.sender == owner, NotOwner(owner));
        _accounts[node].admitted = true;
        emit Admitted(node);
    }

    function lock(address node, uint96 bond) external onlyJobs {
        _requireFree(node, bond);
        _accounts[node].locked += bond;
        _report(node);
    }

    function release(address node, uint96 bond) external onlyJobs {
        _accounts[node].locked -= bond;
        _report(node);
    }

    function credit(address node) external payable onlyJobs {
        _accounts[node].balance += msg.value.toUint128();
        _report(node);
    }

    function burn() external payable onlyJobs {
        _burn(msg.value);
    }

    /// @notice Take a job's whole budget: credit the payouts, refund the rest to the client, and
    /// release or burn each bond.
    function settle(Payout[] calldata payouts, address client) external payable onlyJobs {
        uint256 refund = msg.value;
        uint256 slashed = 0;
        for (uint256 i = 0; i < payouts.length; ++i) {
            Payout calldata payout = payouts[i];
            Account storage node = _accounts[payout.account];
            refund -= payout.amount;
            node.balance += payout.amount;
            node.locked -= payout.bond;
            if (payout.slashed) {
                node.stake -= payout.bond;
                slashed += payout.bond;
            }
            _report(payout.account);
        }
        _accounts[client].balance += refund.toUint128();
        _report(client);
        _burn(slashed);
    }

    function account(address node) external view returns (Account memory) {
        return _accounts[node];
    }

    function stake() public payable {
        require(_accounts[msg.sender].registered, NotRegistered(msg.sender));
        _accounts[msg.sender].stake += msg.value.toUint128();
        _report(msg.sender);
    }

    function _report(address who) private {
        Account storage node = _accounts[who];
        emit FundsChanged(who, node.stake, node.locked, node.balance);
    }

    function _burn(uint256 amount) private {
        if (amount == 0) return;
        emit Burnt(amount);
        Address.sendValue(BURN_ADDRESS, amount);
    }

    function _requireFree(address who, uint256 amount) private view {
        uint256 free = _accounts[who].stake - _accounts[who].locked;
        require(amount <= free, InsufficientStake(who, free, amount));
    }
}
