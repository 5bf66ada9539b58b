"""The commands that need nothing but this machine: `demo`, `plan` and `run`."""

import dataclasses
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tdml.cli.options import BYTES, json_option, option
from tdml.cli.signals import StopSignal
from tdml_client.cli import job_file as job_files

if TYPE_CHECKING:
    from tdml_client.cli.screen import Screen
    from tdml_client.job import Job
    from tdml_client.local import LocalNetwork
    from tdml_client.run import Run

_DEMO_PIPELINES = 4
_FOLDER = click.Path(file_okay=False, path_type=Path)

_home_option = option("--home", type=_FOLDER, help="Keep the network's chain and logs here.")


@click.command()
@option("--adversary", default="sign-flip", help="How the hostile node cheats.")
@_home_option
@json_option
def demo(adversary: str, home: Path | None, as_json: bool) -> None:
    """Train on a local network with one cheat, and watch it get caught."""
    started, network = time.monotonic(), _new_network(home)
    network._fit(_DEMO_PIPELINES, 1, [adversary], None)
    from tdml_client.cli import progress
    from tdml_client.cli.screen import Screen

    screen = Screen(as_json)
    with screen.busy("Loading PyTorch and the digits"):
        from tdml_client.demo import CREDIT, Digits

        digits = Digits(_DEMO_PIPELINES)
    with _running(screen, network):
        screen.say((f"Data: {CREDIT}.", "dim"))
        run = _submit(screen, network, digits.job)
        result = progress.follow(screen, run)
        hostile, state_dict = _hostile(network), result.state_dict
    accuracy, seconds = digits.test_accuracy(state_dict), time.monotonic() - started
    screen.say()
    screen.say(
        (f"Test accuracy {accuracy:.1%}", "bold green"),
        f" on {len(digits.test[1])} digits that no node saw. The demo took {seconds:.0f} s.",
    )
    screen.answer(
        progress.result_document(run.id, result)
        | {"adversaries": hostile, "accuracy": accuracy, "seconds": seconds}
    )


@click.command()
@job_files.argument
@option(
    "--trainer-memory",
    type=BYTES,
    multiple=True,
    help="What each trainer offers, such as 8GiB. Repeat it for unequal trainers.",
)
@json_option
def plan(job_file: Path, trainer_memory: tuple[int, ...], as_json: bool) -> None:
    """Check JOB_FILE's `job`, and print its split, size and cost. Nothing is paid."""
    from tdml_client.cli import planning
    from tdml_client.cli.screen import Screen

    screen, job = Screen(as_json), job_files.load(job_file)
    with screen.busy("Exporting the model and reading the data"):
        found = planning.estimate(job, trainer_memory)
    planning.show(screen, found)


@click.command()
@job_files.argument
@option("--output", "-o", type=_FOLDER, default="tdml-output", help="Where the model goes.")
@option("--adversary", multiple=True, help="Add a node that cheats in this way. Repeatable.")
@option("--trainer-memory", type=BYTES, help="What each trainer offers, such as 2GiB.")
@_home_option
@json_option
def run(
    job_file: Path,
    output: Path,
    adversary: tuple[str, ...],
    trainer_memory: int | None,
    home: Path | None,
    as_json: bool,
) -> None:
    """Train JOB_FILE's `job` on a local network, and write the model."""
    network = _new_network(home)
    from tdml_client.cli import planning, progress
    from tdml_client.cli.screen import Screen
    from tdml_client.terms import pipelines_for

    screen, job = Screen(as_json), job_files.load(job_file)
    if job.validator or job.standby or job.panel or job.allow:
        ignored = (
            "validator, standby, panel and allow" if job.standby else "validator, panel and allow"
        )
        screen.say((f"A local network has its own nodes: ignoring {ignored}.", "dim"))
        job = dataclasses.replace(job, validator=None, standby=None, panel=None, allow=None)
    job = dataclasses.replace(job, pipelines=(pipelines := pipelines_for(job)))
    if job.stages != "auto":
        stages = job.stages
    else:
        stages = len(planning.estimate(job, [trainer_memory]).plan.stages) if trainer_memory else 1
    network._fit(pipelines, stages, adversary, trainer_memory)
    _check_writable(output)
    with _running(screen, network):
        submitted = _submit(screen, network, job)
        result = progress.follow(screen, submitted)
        model = submitted.fetch(output) / "model.safetensors"
        hostile = _hostile(network)
    screen.say()
    screen.say("Wrote ", (str(model), "bold"))
    screen.answer(
        progress.result_document(submitted.id, result)
        | {"adversaries": hostile, "model": str(model)}
    )
    if result.status != "completed":
        raise SystemExit(1)


def _check_writable(folder: Path) -> None:
    """The model goes when the network does, so a bad folder must show before training."""
    import tempfile

    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise click.ClickException(
            f"Cannot write to {folder}: {error.strerror}. Choose another with --output."
        ) from None


def _new_network(home: Path | None) -> "LocalNetwork":
    """Call it before importing PyTorch, which the network then imports alongside."""
    from tdml_client.local import LocalNetwork

    network = LocalNetwork(home=home)
    click.get_current_context().call_on_close(network.close)
    return network


@contextmanager
def _running(screen: "Screen", network: "LocalNetwork") -> Iterator[None]:
    from tdml_client.cli.screen import count

    with _sigterm_as_ctrl_c(), ExitStack() as stack:
        with screen.busy("Starting a chain and its nodes, each in its own process"):
            stack.enter_context(network)
        roles = [node.role for node in network.nodes]
        nodes = (count(roles.count(role), role) for role in ("validator", "server", "trainer"))
        screen.say(("Local network", "bold"), f"  {', '.join(nodes)}; chain at {network.rpc_url}")
        for address, name in _hostile(network).items():
            screen.say(f"{address} will cheat ", (f"({name})", "red"), ". No other node is told.")
        yield


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Since the first release, `kill` has ended a local network with the status 130."""
    try:
        yield
    except StopSignal as stop:
        if stop.exit_code == 128 + signal.SIGTERM:
            raise KeyboardInterrupt from None
        raise


def _submit(screen: "Screen", network: "LocalNetwork", job: "Job") -> "Run":
    from tdml_client.cli.remote import post

    return post(screen, network.client(), job)


def _hostile(network: "LocalNetwork") -> dict[str, str]:
    return {str(node.address): node.adversary for node in network.nodes if node.adversary}


COMMANDS = (demo, plan, run)
