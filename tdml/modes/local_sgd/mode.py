"""The default mode."""

from tdml.modes.base import Mode
from tdml.modes.local_sgd.combiner import LocalSgdCombiner
from tdml.training.spec import Task
from tdml.training.stage_round import StageRound
from tdml.training.work import Work


class LocalSgd(Mode):
    label, first_version = "local-steps mode", 1
    settings = frozenset(
        {"mode", "stages", "aggregator", "top_k", "outer_momentum", "replay", "audit_rate"}
    )
    combiner_type = LocalSgdCombiner
    retries = 1  # a fault costs one pipeline its round, and the others go on

    def work(self, task: Task, device: str) -> Work:
        return StageRound(task, device)
