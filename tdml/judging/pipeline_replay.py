"""Replaying all the stages of a pipeline together, so that no boundary tensor need be fetched."""

import logging
import threading
from collections.abc import Callable

from msgspec import structs

from tdml.core import TdmlError
from tdml.judging.carried_state import CarriedState
from tdml.judging.context import Deliveries, RoundContext
from tdml.proof.executor import STORE_FAULTS, Executor
from tdml.proof.pipeline import replay_pipeline
from tdml.proof.profile import Profile
from tdml.protocol.state import Seat

Matches = dict[tuple[int, int], bool]
"""By round and pipeline, the replays that have been made."""

_log = logging.getLogger(__name__)


class PipelineReplay:
    """Serves the audits of one attempt. It can clear a pipeline's seats, and never convicts one."""

    def __init__(
        self,
        context: RoundContext,
        deliveries: Deliveries,
        executor: Executor,
        state: CarriedState,
        why_not_replayable: Callable[[Seat], str | None],
        matches: Matches,
    ) -> None:
        self._context, self._deliveries, self._executor = context, deliveries, executor
        self._state, self._why_not_replayable = state, why_not_replayable
        self._locks = {each.index: threading.Lock() for each in context.attempt.pipelines}
        self._matches = matches

    def can_run(self, pipeline: int) -> bool:
        """Whether its round can be run here from the model and its states, with nothing else."""
        group = self._context.group(pipeline)
        if any(s.address not in self._deliveries or self._why_not_replayable(s) for s in group):
            return False
        # Stages take turns as threads, in an order that several ranks would not agree on.
        first, *others = (structs.replace(self._profile_of(seat), threads=1) for seat in group)
        return all(each == first and each.ranks == 1 for each in others)

    def matches(self, pipeline: int) -> bool:
        """Whether every stage's trace is what the pipeline gives. False if that is not known."""
        with self._locks[pipeline]:
            if (key := (self._context.attempt.round, pipeline)) not in self._matches:
                self._matches[key] = self.can_run(pipeline) and self._replay(pipeline)
            return self._matches[key]

    def _replay(self, pipeline: int) -> bool:
        context, executor, state = self._context, self._executor, self._state
        group = context.group(pipeline)
        if any(state.rebuild(seat) or state.missing(seat) for seat in group):
            return False
        profiles = [self._profile_of(seat) for seat in group]
        try:
            return executor.run(
                replay_pipeline,
                [context.task(seat) for seat in group],
                [self._deliveries[seat.address] for seat in group],
                executor.device_for(profiles[0]),
                [each.threads for each in profiles],
                profile=profiles[0],
            )
        except STORE_FAULTS:
            raise
        except TdmlError as error:  # such as too little memory for all the stages at once
            _log.warning("Cannot replay pipeline %d here as a whole: %s", pipeline, error)
            return False

    def _profile_of(self, seat: Seat) -> Profile:
        numerics = self._deliveries[seat.address].numerics
        return self._executor.profile_for(self._context.spec, numerics)
