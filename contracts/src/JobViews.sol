// SPDX-License-Identifier: MIT
pragma solidity 0.8.30;

import "./Types.sol";

interface IOutlined {
    function outline(uint256 id) external view returns (Outline memory);
    function settings() external view returns (uint32, uint96, uint32, address[] memory);
}

/// @title Many jobs in one call
/// @notice For readers only. These are part of the registry because `Jobs` has no code room left.
abstract contract JobViews {
    /// @notice Of the registry's own series.
    uint64 public eventCount;

    /// @notice The count of events in the registry's series, the jobs contract's, and these jobs'.
    function outlines(IOutlined jobs, uint256[] calldata ids)
        external
        view
        returns (uint64 registryEvents, uint32 jobsEvents, Outline[] memory found)
    {
        registryEvents = eventCount;
        // slither-disable-next-line unused-return
        (,, jobsEvents,) = jobs.settings();
        found = new Outline[](ids.length);
        for (uint256 i = 0; i < ids.length; ++i) {
            // slither-disable-next-line calls-loop
            found[i] = jobs.outline(ids[i]);
        }
    }

    /// @notice For each job number from `first` to `last`: 0 if there is no such job, 1 if it is
    /// not settled, and 2 if it is.
    function standings(IOutlined jobs, uint256 first, uint256 last)
        external
        view
        returns (bytes memory found)
    {
        found = new bytes(last + 1 - first);
        for (uint256 i = 0; i < found.length; ++i) {
            // slither-disable-next-line calls-loop
            Outline memory job = jobs.outline(first + i);
            if (job.id != 0) found[i] = bytes1(job.status == Status.Settled ? 2 : 1);
        }
    }
}
