// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {IERC20, SafeERC20} from "@openzeppelin/contracts/token/ERC20/utils/SafeERC20.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import "./Errors.sol";
import "./Events.sol";
import {Registry} from "./Registry.sol";
import {Rules} from "./Rules.sol";
import "./Types.sol";

/// @title Who is paid, and out of whose money
/// @dev Wages and fees come from the budget, less the damages that bonds pay in its stead. The
/// payouts from the budget and the refund add up to it. What a guilty bond does not pay is burnt.
library Settlement {
    using Rules for Job;
    using Rules for Party;
    using SafeERC20 for IERC20;

    /// @dev The registry checks the amount, and refuses ether where it wants a token.
    // A library runs in the call of `Jobs`, which is payable.
    // slither-disable-next-line msg-value-in-nonpayable
    function collect(Registry registry, uint96 amount) external {
        IERC20 token = registry.token();
        if (address(token) != address(0) && amount != 0) {
            token.safeTransferFrom(msg.sender, address(this), amount);
        }
        registry.deposit{value: msg.value}(amount);
    }

    function settle(Job storage job) external {
        job.requireStatus(Status.Ended);
        Rules.requirePassed(job.deadline);
        require(job.openAppeals == 0, AppealsOpen(job.openAppeals));
        payOut(job);
    }

    /// @dev For the other libraries too; `Jobs` does not expose it.
    function payOut(Job storage job) public {
        job.status = Status.Settled;
        (Payout[] memory payouts, uint256 total) = _claims(job);
        uint256 covered = _chargeBonds(job, payouts, total);
        uint256 refund = job.budget - (total - covered);

        Transfer[] memory transfers = new Transfer[](payouts.length + 2);
        uint256 slashed = 0;
        uint256 left = covered;
        for (uint256 i = 0; i < payouts.length; ++i) {
            Payout memory payout = payouts[i];
            transfers[i] = _transfer(job.parties[payout.account], payout);
            slashed += payout.slashed;
            if (payout.amount == 0) continue;
            // In proportion. Dividing what is left, by what is left, leaves no dust.
            payout.compensation = uint96((left * payout.amount) / total);
            left -= payout.compensation;
            total -= payout.amount;
            payout.amount -= payout.compensation;
        }
        transfers[payouts.length] = Transfer(job.client, 0, 0, uint128(refund));
        transfers[payouts.length + 1].paid = uint128(slashed - covered);
        emit JobSettled(job.id, job.nextEvent(), payouts, refund);
        job.registry.distribute(transfers);
    }

    /// @dev From now on the client pays at most `limit`, and the validator's bond pays the rest.
    function limitBill(Job storage job, address validator, uint96 limit) internal {
        if (job.liable != address(0) && limit >= job.billLimit) return;
        job.liable = validator;
        job.billLimit = limit;
    }

    /// @dev The validator, the standby if there is one, and the seats.
    function _claims(Job storage job) private view returns (Payout[] memory all, uint256 total) {
        uint256 first = job.terms.standby == address(0) ? 1 : 2;
        all = new Payout[](first + job.members.length);
        for (uint256 i = 0; i < all.length; ++i) {
            address account = i >= first
                ? job.members[i - first]
                : i == 0 ? job.terms.validator : job.terms.standby;
            Party storage party = job.parties[account];
            // A seat that the client had convicted keeps its other wages, or the client would get
            // sound work for nothing.
            uint96 amount = party.accused || party.defaulted ? 0 : party.earned;
            all[i] = Payout(account, amount, 0, 0, party.isGuilty());
            total += amount;
        }
    }

    /// @dev Sets what each bond loses.
    /// @return covered The part of `total` that bonds pay.
    function _chargeBonds(Job storage job, Payout[] memory payouts, uint256 total)
        private
        view
        returns (uint256 covered)
    {
        for (uint256 i = 0; i < payouts.length; ++i) {
            Party storage party = job.parties[payouts[i].account];
            if (party.damages == 0) continue;
            uint256 due = Math.min(party.damages, party.bond);
            payouts[i].slashed = uint96(Math.min(due, total - covered));
            covered += payouts[i].slashed;
        }
        for (uint256 i = 0; i < payouts.length; ++i) {
            Payout memory payout = payouts[i];
            uint96 bond = job.parties[payout.account].bond;
            if (payout.account == job.liable) {
                uint256 excess = Math.saturatingSub(total - covered, job.billLimit);
                uint96 more = uint96(Math.min(excess, bond - payout.slashed));
                payout.slashed += more;
                covered += more;
            }
            if (payout.guilty) payout.slashed = bond;
        }
    }

    function _transfer(Party storage party, Payout memory payout)
        private
        view
        returns (Transfer memory)
    {
        uint128 released = uint128(party.bond - payout.slashed) + party.appealBond;
        return Transfer(payout.account, released, payout.slashed, payout.amount);
    }
}
