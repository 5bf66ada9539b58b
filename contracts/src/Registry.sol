// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {IERC20, SafeERC20} from "@openzeppelin/contracts/token/ERC20/utils/SafeERC20.sol";
import {Address} from "@openzeppelin/contracts/utils/Address.sol";
import {Create2} from "@openzeppelin/contracts/utils/Create2.sol";
import {ReentrancyGuard} from "@openzeppelin/contracts/utils/ReentrancyGuard.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {SafeCast} from "@openzeppelin/contracts/utils/math/SafeCast.sol";

import "./Errors.sol";
import "./Events.sol";
import {JobViews} from "./JobViews.sol";
import "./Types.sol";

/// @title Nodes, their stake, and everyone's balance
/// @notice It holds all of a deployment's money, in ether or in one ERC-20 token, and outlives any
/// jobs contract. Only a contract that a node has authorized can lock its stake. The owner admits
/// and revokes validators, and has no other power.
/// @dev What it holds equals the sum of all stakes and balances, and of what was burnt. A jobs
/// contract's escrow is its balance. Burning is an entry in the books, so that no token can
/// refuse it.
contract Registry is ReentrancyGuard, JobViews {
    using SafeCast for uint256;
    using SafeERC20 for IERC20;

    struct Account {
        uint128 stake; // Free and locked together.
        uint128 locked;
        uint128 balance;
        bool registered;
        bool admitted;
        Role role;
    }

    struct Entry {
        address listing; // Its code is a zero byte, and then the listing.
        uint40 registeredAt;
        uint48 registeredBlock; // On some rollups, a block of the parent chain.
        bool revoked; // Ever.
    }

    /// @dev What `members` returns.
    struct Member {
        address node;
        Account account;
        Entry entry;
        bytes listingCode;
    }

    address public immutable owner;
    /// @notice Zero for ether.
    IERC20 public immutable token;
    /// @notice No event of this registry is older.
    uint256 public immutable firstBlock;

    uint192 public burnt;
    mapping(address node => mapping(address jobs => bool)) public authorized;
    mapping(address node => mapping(address jobs => uint128)) public bonds;
    mapping(address node => Account) private _accounts;
    mapping(address node => Entry) private _entries;
    /// @dev Everyone who has registered, or been admitted or revoked. With the entries, it serves
    /// readers whose RPC node has pruned the events.
    address[] private _members;

    /// @param firstBlock_ As the chain's nodes count. On some rollups `block.number` is not that.
    constructor(IERC20 token_, uint256 firstBlock_) {
        owner = msg.sender;
        token = token_;
        firstBlock = firstBlock_;
    }

    /// @notice Join or replace the listing, authorize a jobs contract, and add to the stake.
    /// @param listing How to reach the node, and what it offers.
    function register(Role role, bytes calldata listing, address jobs, uint128 amount)
        external
        payable
    {
        require(listing.length <= MAX_LISTING_BYTES, TooLong(listing.length, MAX_LISTING_BYTES));
        Account storage node = _accounts[msg.sender];
        require(role == node.role || node.locked == 0, RoleInUse(node.locked));
        _enrol(msg.sender);
        Entry storage entry = _entries[msg.sender];
        if (!node.registered) {
            entry.registeredAt = uint40(block.timestamp);
            entry.registeredBlock = uint48(block.number);
        }
        entry.listing = _storeAsCode(listing);
        node.registered = true;
        node.role = role;
        emit Registered(msg.sender, ++eventCount, role, listing);
        authorize(jobs, true);
        stake(amount);
    }

    /// @notice Move free stake to the balance.
    function unstake(uint128 amount) external {
        Account storage node = _accounts[msg.sender];
        _requireFree(msg.sender, amount);
        node.stake -= amount;
        node.balance += amount;
        _report(msg.sender);
    }

    /// @notice Add to the caller's balance.
    function deposit(uint128 amount) external payable {
        _collect(amount);
        _accounts[msg.sender].balance += amount;
        _report(msg.sender);
    }

    /// @notice Send the caller's whole balance to `to`.
    function withdraw(address payable to) external nonReentrant {
        require(to != address(0), ZeroAddress());
        uint256 amount = _accounts[msg.sender].balance;
        require(amount != 0, NothingToWithdraw());
        _accounts[msg.sender].balance = 0;
        _report(msg.sender);
        emit Withdrawn(msg.sender, ++eventCount, to, amount);
        if (address(token) == address(0)) Address.sendValue(to, amount);
        else token.safeTransfer(to, amount);
    }

    /// @notice Let `node` be a job's validator or sit on a panel.
    function admit(address node) external {
        require(msg.sender == owner, NotOwner(owner));
        _enrol(node);
        _accounts[node].admitted = true;
        emit Admitted(node, ++eventCount);
    }

    /// @notice The owner, or a contract that holds a validator's bond, takes its admission back.
    function revoke(address node) external {
        require(msg.sender == owner || bonds[node][msg.sender] != 0, NotOwner(owner));
        _enrol(node);
        _entries[node].revoked = true;
        _accounts[node].admitted = false;
        emit Revoked(node, ++eventCount);
    }

    /// @notice A contract that `node` has authorized takes a bond from its free stake.
    function lock(address node, uint128 bond) external {
        require(authorized[node][msg.sender], NotAuthorized(node));
        _requireFree(node, bond);
        bonds[node][msg.sender] += bond;
        _accounts[node].locked += bond;
        _report(node);
    }

    /// @notice Release or seize bonds that the caller holds, and pay out of its balance and what
    /// it seizes. What is paid to the zero address is burnt.
    function distribute(Transfer[] calldata transfers) external {
        uint256 available = _accounts[msg.sender].balance;
        uint256 spent = 0;
        for (uint256 i = 0; i < transfers.length; ++i) {
            available += transfers[i].seized;
            spent += transfers[i].paid;
        }
        _accounts[msg.sender].balance = (available - spent).toUint128();
        for (uint256 i = 0; i < transfers.length; ++i) {
            _apply(transfers[i]);
        }
        _report(msg.sender);
    }

    function account(address node) external view returns (Account memory) {
        return _accounts[node];
    }

    /// @notice Up to `most` of those who have registered, or been admitted or revoked.
    function members(uint256 first, uint256 most) external view returns (Member[] memory found) {
        found = new Member[](Math.min(most, Math.saturatingSub(_members.length, first)));
        for (uint256 i = 0; i < found.length; ++i) {
            address node = _members[first + i];
            found[i] = Member(node, _accounts[node], _entries[node], _entries[node].listing.code);
        }
    }

    function isValidator(address node) external view returns (bool) {
        return _accounts[node].admitted && _accounts[node].role == Role.Validator;
    }

    /// @notice Let a jobs contract lock the caller's stake, or stop it from locking more.
    function authorize(address jobs, bool allowed) public {
        authorized[msg.sender][jobs] = allowed;
        emit Authorized(msg.sender, ++eventCount, jobs, allowed);
    }

    function stake(uint128 amount) public payable {
        require(_accounts[msg.sender].registered, NotRegistered(msg.sender));
        _collect(amount);
        _accounts[msg.sender].stake += amount;
        _report(msg.sender);
    }

    function _enrol(address node) private {
        Account storage known = _accounts[node];
        if (!known.registered && !known.admitted && !_entries[node].revoked) _members.push(node);
    }

    /// @dev A byte of code costs 200 gas, and a byte of storage 690. Data that was stored before
    /// costs nothing. The leading zero is `STOP`, so none of it can run.
    function _storeAsCode(bytes calldata data) private returns (address where) {
        // PUSH2 size, DUP1, PUSH1 10, PUSH0, CODECOPY, PUSH0, RETURN
        bytes memory creation =
            bytes.concat(hex"61", bytes2(uint16(data.length + 1)), hex"80600a5f395ff300", data);
        where = Create2.computeAddress(0, keccak256(creation));
        if (where.code.length == 0) where = Create2.deploy(0, 0, creation);
    }

    function _apply(Transfer calldata change) private {
        uint128 unlocked = change.released + change.seized;
        if (unlocked == 0 && change.paid == 0) return;
        bonds[change.account][msg.sender] -= unlocked;
        if (change.account == address(0)) {
            // The jobs contract burns at most once in a list.
            // slither-disable-next-line costly-loop
            burnt += change.paid;
            // Every event takes a number.
            // slither-disable-next-line costly-loop
            emit Burnt(++eventCount, change.paid);
            return;
        }
        Account storage node = _accounts[change.account];
        node.locked -= unlocked;
        node.stake -= change.seized;
        node.balance += change.paid;
        _report(change.account);
    }

    /// @dev The exact amount must arrive, which rules out a token that takes a fee.
    function _collect(uint256 amount) private nonReentrant {
        require(address(token) == address(0) || msg.value == 0, EtherNotAccepted(address(token)));
        uint256 received = msg.value;
        if (address(token) != address(0) && amount != 0) {
            uint256 before = token.balanceOf(address(this));
            token.safeTransferFrom(msg.sender, address(this), amount);
            received = token.balanceOf(address(this)) - before;
        }
        // Only a change of balance is compared, so a gift to the registry cannot make this fail.
        // slither-disable-next-line incorrect-equality
        require(received == amount, WrongAmount(received, amount));
    }

    function _report(address who) private {
        Account storage node = _accounts[who];
        // Every event takes a number.
        // slither-disable-next-line costly-loop
        emit FundsChanged(who, ++eventCount, node.stake, node.locked, node.balance);
    }

    function _requireFree(address who, uint256 amount) private view {
        uint256 free = _accounts[who].stake - _accounts[who].locked;
        require(amount <= free, InsufficientStake(who, free, amount));
    }
}
