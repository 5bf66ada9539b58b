"""Compiling portable arithmetic's fused backends, where no deadline waits for it.

Until that is done a node's workers do without them. The bits are the same either way.
"""

import contextlib
import fcntl
import logging
import os
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from weakref import WeakSet

from tdml.arithmetic.portable import kernel
from tdml.core import TdmlError
from tdml.proof.profile import pin_numerics
from tdml_node.workers.forkserver import Forks

compiled = WeakSet[Forks]()
"""Those on whose machine numba's cache holds them, so that a worker only has to load them."""

_log = logging.getLogger(__name__)


def compile_backends(forks: Forks, device: str) -> None:
    """Returns when a child has tested every backend. It runs nothing of a stranger's."""
    if not find_spec("numba"):
        _log.info("Portable jobs would run faster with numba, which TDML's `fast` extra installs.")
        return
    try:
        child = forks.start(f"{__name__}:_test_backends", device)
        try:
            names = child.connection.recv_bytes().decode()
        finally:
            child.stop()
    except (EOFError, OSError, TdmlError):
        _log.warning(
            "The fused backends could not be compiled and kept, so portable jobs run slower. "
            "NUMBA_CACHE_DIR names a folder to keep them in."
        )
    else:
        _log.info("Backends for portable jobs: %s.", names or "none")
        compiled.add(forks)


def _test_backends(pipe: Connection, device: str) -> None:
    import numba

    os.nice(19)
    numba.njit(cache=True)(kernel.self_test)  # which compiles nothing, and raises without a cache
    pin_numerics(1)
    # Nodes on one machine share the cache, so they take turns and only the first compiles.
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(Path(kernel.__file__).parent, os.O_RDONLY), fcntl.LOCK_EX)
    chosen = [kernel.self_test(place) for place in dict.fromkeys(("cpu", device))]
    names = {name for each in chosen for backends in each.values() for name in backends}
    pipe.send_bytes(", ".join(sorted(names)).encode())
