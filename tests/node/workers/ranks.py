"""Work for `test_distributed.py` that a worker process must be able to import."""

from tdml.proof.pipeline import rerun_pipeline
from tdml.proof.recording import StageTransport, record_round
from tdml.proof.trace import Delivery
from tdml.training.stage_round import StageRound


def deliver(tasks, numerics) -> list[Delivery]:
    return rerun_pipeline(tasks, numerics, "cpu")


def held_share(task) -> dict[str, float]:
    """By weight that is cut over the ranks, the share of it that rank 0 holds."""
    work = StageRound(task)
    work.begin()
    cut = {name: value for name, value in work.state.items() if hasattr(value, "to_local")}
    return {name: v.to_local().untyped_storage().nbytes() / v.nbytes for name, v in cut.items()}


class _Recording(StageTransport):
    def __init__(self, delivery):
        self._heard = iter(delivery.received)

    def send(self, message, payload=()):
        pass

    def receive_any(self, sequences):
        return next(self._heard)


def redo(task, delivery) -> Delivery:
    """Run a stage on the inputs that `delivery` lists."""
    return record_round(StageRound(task), delivery.numerics, _Recording(delivery))
