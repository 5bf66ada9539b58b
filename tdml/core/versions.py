"""Execution versions. One stands for all that decides a job's bits: data order, seeds, kernels,
codecs, and the layout of traces and updates. A released version never changes."""

from typing import Literal

EXECUTION_VERSIONS = (1, 2)
"""Those that this release runs and replays, oldest first."""

PortableName = Literal["portable", "portable-fast"]
"""The arithmetics beside native, from execution version 2 on."""

AuditName = Literal["rounds"]
"""The kinds of audit beside that of segments, from execution version 2 on."""
