"""Where a pure function runs: for a daemon in its worker processes, for a tool in its own."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

from msgspec import structs

from tdml.arithmetic.portable.errors import SelfTestError
from tdml.core import Digest, MissingBlobError, StorageError, TdmlError
from tdml.proof.probe import Probe, run_probe
from tdml.proof.profile import PORTABLE_PROFILE, Profile, detect_profile, pin_numerics
from tdml.proof.trace import Numerics
from tdml.training.spec import JobSpec

T = TypeVar("T")
Args = TypeVarTuple("Args")

_REMEMBERED_PROBES = 1024
MAX_THREADS = max(16, 4 * (os.cpu_count() or 1))


class WorkerError(TdmlError):
    """The work raised an error, as a stranger's graph or weights can make it."""

    @staticmethod
    def of(error: Exception) -> "WorkerError":
        kind = OutOfMemoryError if is_out_of_memory(error) else WorkerError
        return kind(f"{type(error).__name__}: {str(error)[:400]}")


class OutOfMemoryError(WorkerError):
    """The work needs more memory than this machine gives it."""


class WorkerDiedError(WorkerError):
    """The process ended in mid-work."""


class WorkerStartError(WorkerDiedError):
    """No process could be started, which is never the fault of the work."""


STORE_FAULTS = (MissingBlobError, StorageError)
WORKER_FAULTS = (WorkerDiedError, OutOfMemoryError)
"""A forged tensor can bring these about too, so a replay may yet find a seat at fault."""
LOCAL_FAULTS = (*STORE_FAULTS, *WORKER_FAULTS, SelfTestError)
"""Failures of the machine that runs the work. No verdict may rest on one."""


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator raises a plain `RuntimeError`, so only its text can tell."""
    said = "allocate memory" in str(error) or "out of memory" in str(error)
    return said or isinstance(error, MemoryError | OutOfMemoryError)


class Executor(ABC):
    """Safe to call from many threads. A function's result must fit its return annotation."""

    max_ranks = 1
    """Ask `why_not_replayable` before running under a stranger's profile."""

    def __init__(self, device: str, profile: Profile) -> None:
        self.device, self.profile = device, profile
        self._probes: dict[tuple[str, Probe, Profile], Digest] = {}
        self._probing = WeakValueDictionary[object, threading.Condition]()
        self._lock = threading.Lock()

    @abstractmethod
    def run(
        self, function: Callable[[*Args], T], *arguments: *Args, profile: Profile | None = None
    ) -> T:
        """Call `function` with pinned numerics: as a trainer with `profile` would, if given."""

    @property
    def workers(self) -> int:
        """How many calls it can run at once."""
        return 1

    @property
    def profiles(self) -> tuple[Profile, ...]:
        """One for each kind of machine that it has. `profile` is the first."""
        return (self.profile,)

    def for_job(self, *, portable: bool, wanted: Callable[[], bool]) -> "Executor":
        """The same, free to run a portable job's work anywhere, and to cancel what is not wanted.

        A call that is cancelled raises `AbandonedError`.
        """
        return self

    def run_each(self, function: Callable[[*Args], T], calls: Sequence[tuple[*Args]]) -> list[T]:
        """Run the calls side by side. None is still running when the first error comes out."""
        if (count := min(self.workers, len(calls))) < 2:
            return [self.run(function, *arguments) for arguments in calls]
        with ThreadPoolExecutor(count, "calls") as threads:
            return list(threads.map(lambda arguments: self.run(function, *arguments), calls))

    def device_for(self, profile: Profile) -> str:
        """Where to replay work that was done under `profile`. A machine with a card has a CPU."""
        return "cpu" if profile.device == "cpu" else self.device

    def unlike(self, profile: Profile) -> str | None:
        """Why none of its devices can compute under `profile`, if none can."""
        reasons = [self.unlike_on(own, profile) for own in self.profiles]
        return reasons[0] if all(reasons) else None

    def unlike_on(self, own: Profile, profile: Profile) -> str | None:
        """The same for the machines of one of its `profiles`."""
        on_cpu = self.device_for(profile) == "cpu"
        return profile.unlike(structs.replace(own, device="cpu") if on_cpu else own)

    def profile_for(self, spec: JobSpec, numerics: Numerics) -> Profile:
        """What to replay a trainer's work under. Its claim has no say over portable work."""
        return self.profile if spec.arithmetic.portable else numerics.profile

    def why_not_replayable(self, spec: JobSpec, probe: Probe, numerics: Numerics) -> str | None:
        """What keeps this executor from reproducing a trainer's bits, if anything does.

        In a portable job nothing can, so no false claim of a trainer's puts it beyond replay.
        """
        return None if spec.arithmetic.portable else self.why_probe_fails(spec, probe, numerics)

    def why_probe_fails(self, spec: JobSpec, probe: Probe, numerics: Numerics) -> str | None:
        """Why a trainer that claims `numerics` would not get the bits that this executor does."""
        if spec.arithmetic.portable:
            due = Numerics(PORTABLE_PROFILE, self.probe_digest(spec, probe, self.profile))
            return None if numerics == due else "its probe is not the one that every machine gives"
        if unlike := self.unlike(profile := numerics.profile):
            return unlike
        if profile.ranks > self.max_ranks:
            return f"it has {profile.ranks} ranks, and at most {self.max_ranks} can be run here"
        if profile.threads > MAX_THREADS:  # or a trainer could make every audit of it crawl
            return f"it runs {profile.threads} threads, and at most {MAX_THREADS} can be run here"
        if self.probe_digest(spec, probe, profile) == numerics.probe:
            return None
        return f"its probe differs from the one computed under its declared profile, {profile}"

    def probe_digest(self, spec: JobSpec, probe: Probe, profile: Profile) -> Digest:
        key = spec.salt, probe, profile
        with self._lock:  # a long probe holds up only those who wait for the same one
            turn = self._probing.setdefault(key, threading.Condition())
        with turn:
            if (digest := self._probes.get(key)) is None:
                digest = self.run(run_probe, spec, probe, self.device_for(profile), profile=profile)
                if len(self._probes) >= _REMEMBERED_PROBES:
                    self._probes.clear()
                self._probes[key] = digest
        return digest


class InlineExecutor(Executor):
    def __init__(self, device: str = "cpu", threads: int = 1) -> None:
        super().__init__(device, detect_profile(device, threads))
        self._turn = threading.Lock()

    def run(
        self, function: Callable[[*Args], T], *arguments: *Args, profile: Profile | None = None
    ) -> T:
        with self._turn:
            pin_numerics((profile or self.profile).threads)
            try:
                return function(*arguments)
            except TdmlError:
                raise
            except Exception as error:
                raise WorkerError.of(error) from error


class ExecutorWrapper(Executor):
    """Has the machines of another executor, and deals with their faults in a way of its own."""

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor.device, executor.profile)
        self._executor = executor

    @property
    def workers(self) -> int:
        return self._executor.workers

    @property
    def profiles(self) -> tuple[Profile, ...]:
        return self._executor.profiles

    def why_not_replayable(self, spec: JobSpec, probe: Probe, numerics: Numerics) -> str | None:
        return self._executor.why_not_replayable(spec, probe, numerics)


class WorkFaultExecutor(ExecutorWrapper):
    """Another executor, whose `WORKER_FAULTS` come out as plain failures of the work."""

    def run(
        self, function: Callable[[*Args], T], *arguments: *Args, profile: Profile | None = None
    ) -> T:
        try:
            return self._executor.run(function, *arguments, profile=profile)
        except WORKER_FAULTS as fault:
            raise WorkerError(str(fault)) from fault

    def why_not_replayable(self, spec: JobSpec, probe: Probe, numerics: Numerics) -> str | None:
        try:
            return self._executor.why_not_replayable(spec, probe, numerics)
        except WORKER_FAULTS as fault:
            raise WorkerError(str(fault)) from fault
