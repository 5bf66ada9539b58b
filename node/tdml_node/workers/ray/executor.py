"""Which Ray node a call may run on. One that is lost costs the call a retry on another."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from tdml.core import AbandonedError, TdmlError
from tdml.proof.executor import Executor, ExecutorWrapper
from tdml.proof.probe import Probe
from tdml.proof.profile import Profile
from tdml.proof.trace import Numerics
from tdml.storage.store import Store
from tdml.training.spec import JobSpec
from tdml_node.settings import NodeSettings
from tdml_node.workers.distributed import MAX_AUDITED_RANKS
from tdml_node.workers.ray.cluster import Cluster, Fits
from tdml_node.workers.ray.machines import Machine, choose_machines, describe_machine

T = TypeVar("T")
Args = TypeVarTuple("Args")

_log = logging.getLogger(__name__)


class RayExecutor(Executor):
    """Its profiles are those that the cluster has at the start, each on one kind of machine.

    Work that names no profile runs on the first kind, so that a round's scores can be compared.
    """

    max_ranks = MAX_AUDITED_RANKS

    def __init__(self, address: str, settings: NodeSettings, store: Store) -> None:
        own = describe_machine("cpu", settings.threads)
        self.cluster = Cluster(address, settings, store)
        pools, workers = self.cluster.pools, Counter[Machine]()
        for pool in pools:
            workers[pool.machine] += pool.executor.workers
        self._machines = choose_machines(workers, own)
        super().__init__(settings.device, self._machines[0].profile)
        for node in {pool.node for pool in pools if pool.machine not in self._machines}:
            _log.warning("%s gets portable work only: its CPU or libraries are unlike.", node)

    @property
    def profiles(self) -> tuple[Profile, ...]:
        return tuple(machine.profile for machine in self._machines)

    @property
    def workers(self) -> int:
        return self.workers_that(self.fit_for(None))

    def run(
        self, function: Callable[[*Args], T], *arguments: *Args, profile: Profile | None = None
    ) -> T:
        fits = self.fit_for(profile)
        return self.run_on(fits, lambda: True, function, *arguments, profile=profile)

    def for_job(self, *, portable: bool, wanted: Callable[[], bool]) -> Executor:
        return _JobExecutor(self, portable, wanted)

    def why_not_replayable(self, spec: JobSpec, probe: Probe, numerics: Numerics) -> str | None:
        ranks = numerics.profile.ranks
        if self.device_for(numerics.profile) != "cpu" and ranks > 1:
            return f"its {ranks} ranks need a card each, and a Ray worker has one"
        return super().why_not_replayable(spec, probe, numerics)

    def close(self) -> None:
        self.cluster.close()

    def fit_for(self, profile: Profile | None) -> Fits:
        able = (m for m in self._machines if not profile or not self.unlike_on(m.profile, profile))
        machine = next(able, None)
        if machine is None and profile:
            raise TdmlError(f"The work cannot be run here: {self.unlike(profile)}.")
        return lambda pool: pool.machine == machine

    def workers_that(self, fits: Fits) -> int:
        return max(1, sum(pool.executor.workers for pool in self.cluster.pools if fits(pool)))

    def run_on(
        self,
        fits: Fits,
        wanted: Callable[[], bool],
        function: Callable[[*Args], T],
        *arguments: *Args,
        profile: Profile | None,
    ) -> T:
        while True:
            with self.cluster.borrowed(fits, wanted) as pool:
                try:
                    return pool.executor.run_while(wanted, function, *arguments, profile=profile)
                except AbandonedError:
                    raise
                except TdmlError as error:
                    if (cause := pool.why_unfit(error)) is None:
                        raise
                    self.cluster.drop(pool, cause)


class _JobExecutor(ExecutorWrapper):
    def __init__(self, executor: RayExecutor, portable: bool, wanted: Callable[[], bool]) -> None:
        super().__init__(executor)
        self._ray, self._portable, self._wanted = executor, portable, wanted

    @property
    def workers(self) -> int:
        return self._ray.workers_that(self._fit_for(None))

    def run(
        self, function: Callable[[*Args], T], *arguments: *Args, profile: Profile | None = None
    ) -> T:
        fits = self._fit_for(profile)
        return self._ray.run_on(fits, self._wanted, function, *arguments, profile=profile)

    def _fit_for(self, profile: Profile | None) -> Fits:
        if self._portable:
            return lambda pool: not pool.portable_failure
        return self._ray.fit_for(profile)
