"""The work that a task calls for."""

from tdml.modes.batch_inference.work import MapRound
from tdml.modes.parameter_server.exchange import Exchange
from tdml.modes.parameter_server.server import GradientServer, log_number
from tdml.modes.parameter_server.trainer import GradientTrainer
from tdml.training.spec import Task
from tdml.training.stage_round import StageRound
from tdml.training.work import Work


def work_for(task: Task, device: str) -> Work:
    if sharing := task.spec.sharing:
        serves = task.assignment.stage >= sharing.trainers
        return (GradientServer if serves else GradientTrainer)(task, device)
    return (MapRound if task.spec.maps else StageRound)(task, device)


def needs_of(task: Task) -> tuple[list[int], bool]:
    """The parts of the model that the work reads, and whether it reads their optimizer state."""
    spec, assignment = task.spec, task.assignment
    if spec.sharing is None:
        return spec.held_parts(assignment.cuts, assignment.stage), False
    if assignment.stage < spec.sharing.trainers:
        return spec.held_parts(assignment.cuts, 0), False
    exchange = Exchange(spec, assignment)
    return [exchange.part_of[name] for name in exchange.held_by(assignment.stage)], True


def most_update_parts(task: Task) -> int:
    spec, assignment = task.spec, task.assignment
    if spec.sharing:
        return log_number(spec) + 1
    return (
        spec.recipe.segments
        if spec.maps
        else len(spec.owned_parts(assignment.cuts, assignment.stage))
    )
