// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import {EndReason} from "../src/Types.sol";
import {vm} from "./Harness.sol";
import {Players} from "./Players.sol";

/// @dev The players are a contract of their own, so that both currencies share one compilation.
abstract contract Invariants {
    struct Target {
        address addr;
        bytes4[] selectors;
    }

    Players private players;

    function afterInvariant() external {
        players.freeEverything();
        players.checkBooks();
    }

    /// @dev Invariants say nothing of states that the players never reach.
    function test_ThePlayersReachEveryPath() external {
        for (uint256 seed = 0; seed < 600; ++seed) {
            players.play(seed);
        }
        players.checkBooks();
        string[36] memory paths = [
            "named panel",
            "drawn panel",
            "redraw",
            "seat upheld",
            "seat restored",
            "seat overturned",
            "seat dismissed",
            "client upheld",
            "client restored",
            "client overturned",
            "client dismissed",
            "model withheld",
            "model delivered",
            "rollback",
            "acquittal after a rollback",
            "retry",
            "takeover",
            "wage restored",
            "close by the standby",
            "dropped attempt paid",
            "audits finished later",
            "end with audits pending",
            "wages paid by a bond",
            "resignation",
            "release",
            "late wage, rounds later",
            "late fraud",
            "late work at a whole wage",
            "dropped late work paid",
            "end put off for late work",
            "metered wage",
            "close held back",
            "close and opening in one call",
            "equivocation",
            "missed challenge",
            "extension"
        ];
        string memory missed = "";
        for (uint256 i = 0; i < paths.length; ++i) {
            if (players.reached(paths[i]) == 0) missed = string.concat(missed, ", ", paths[i]);
        }
        require(bytes(missed).length == 0, string.concat("never reached", missed));
        for (uint8 reason = 0; reason < uint8(EndReason.None); ++reason) {
            vm.assertLe(1, players.endings(EndReason(reason)), "jobs that end for some reason");
        }
    }

    /// @dev One campaign checks them all: forge would run a separate one for each.
    function invariant_TheBooksHold() external view {
        players.checkBooks();
    }

    function targetContracts() external view returns (address[] memory targets) {
        targets = new address[](1);
        targets[0] = address(players);
    }

    function targetSelectors() external view returns (Target[] memory targets) {
        targets = new Target[](1);
        targets[0] = Target(address(players), new bytes4[](1));
        targets[0].selectors[0] = Players.play.selector;
    }

    function _hirePlayers(address token) internal {
        players = Players(vm.deployCode("Players.sol:Players", abi.encode(token)));
    }
}

contract EtherInvariantsTest is Invariants {
    function setUp() external {
        _hirePlayers(address(0));
    }
}

contract TokenInvariantsTest is Invariants {
    function setUp() external {
        _hirePlayers(vm.deployCode("PlainToken.sol:PlainToken", ""));
    }
}
