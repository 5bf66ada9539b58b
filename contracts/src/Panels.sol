// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "./Errors.sol";
import "./Events.sol";
import {Rules} from "./Rules.sol";
import "./Types.sol";

/// @title The validators that panels are drawn from
/// @dev A pool is a name for what its members can replay. The contracts give it no meaning.
library Panels {
    function volunteer(Network storage network, bytes32[] calldata pools) external {
        require(network.registry.isValidator(msg.sender), NotAdmitted(msg.sender));
        Rules.requireRange("pools", pools.length, 1, MAX_POOLS);
        Volunteer storage node = network.volunteer[msg.sender];
        if (node.position == 0) {
            require(network.volunteers.length < MAX_VOLUNTEERS, TooManyVolunteers(MAX_VOLUNTEERS));
            network.volunteers.push(msg.sender);
            node.position = uint8(network.volunteers.length);
        }
        node.pools = pools;
        node.sinceBlock = uint64(block.number);
        emit Volunteered(msg.sender, ++network.eventCount, pools);
        if (node.bonded) return;
        node.bonded = true;
        network.registry.lock(msg.sender, network.panelBond);
    }

    function leave(Network storage network, address node) external {
        require(network.volunteer[node].position != 0, NotVolunteer(node));
        bool may = msg.sender == node || !network.registry.isValidator(node);
        require(may, StillAdmitted(node));
        _unlist(network, node);
        _freeBond(network, node, false);
    }

    /// @dev For `Appeals`, when a member's hearing is over. One that was silent is drawn no more,
    /// and loses its bond if the hearing failed for want of a majority.
    function discharge(Network storage network, address member, bool silent, bool failed) external {
        --network.volunteer[member].hearings;
        if (silent) _unlist(network, member);
        _freeBond(network, member, silent && failed);
    }

    /// @dev The eligible volunteers with the highest tickets. Nobody can improve a ticket once the
    /// seed is known, since only those that were listed before `beforeBlock` take part.
    function choose(Network storage network, Job storage job, bytes32 seed, uint256 beforeBlock)
        external
        view
        returns (address[] memory panel)
    {
        uint256[] memory tickets = new uint256[](network.volunteers.length);
        uint256 eligible = 0;
        for (uint256 i = 0; i < tickets.length; ++i) {
            address node = network.volunteers[i];
            if (!_isEligible(network, job, node, beforeBlock)) continue;
            tickets[i] = uint256(keccak256(abi.encode(seed, node))) | 1;
            ++eligible;
        }
        panel = new address[](eligible < DRAWN_PANEL ? eligible : DRAWN_PANEL);
        for (uint256 i = 0; i < panel.length; ++i) {
            panel[i] = network.volunteers[_takeHighest(tickets)];
        }
    }

    function _unlist(Network storage network, address node) private {
        uint8 position = network.volunteer[node].position;
        if (position == 0) return;
        address last = network.volunteers[network.volunteers.length - 1];
        network.volunteers[position - 1] = last;
        network.volunteer[last].position = position;
        network.volunteers.pop();
        network.volunteer[node].position = 0;
        emit Volunteered(node, ++network.eventCount, new bytes32[](0));
    }

    function _freeBond(Network storage network, address member, bool burn) private {
        Volunteer storage node = network.volunteer[member];
        if (!node.bonded || !(burn || (node.position == 0 && node.hearings == 0))) return;
        node.bonded = false;
        uint96 lost = burn ? network.panelBond : 0;
        Transfer memory change = Transfer(member, network.panelBond - lost, lost, 0);
        network.registry.distribute(Rules.split(change, new address[](1), lost));
    }

    function _isEligible(Network storage network, Job storage job, address node, uint256 before)
        private
        view
        returns (bool)
    {
        Volunteer storage found = network.volunteer[node];
        if (found.sinceBlock >= before || Rules.isPrincipal(job, node)) return false;
        uint256 count = found.pools.length;
        for (uint256 i = 0; i < count; ++i) {
            // The registry is this deployment's own, and this returns after one call.
            // slither-disable-next-line calls-loop
            if (found.pools[i] == job.terms.panelPool) return network.registry.isValidator(node);
        }
        return false;
    }

    function _takeHighest(uint256[] memory tickets) private pure returns (uint256 best) {
        for (uint256 i = 1; i < tickets.length; ++i) {
            if (tickets[i] > tickets[best]) best = i;
        }
        tickets[best] = 0;
    }
}
