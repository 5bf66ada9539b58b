"""`tdml serve`: a model behind a local gateway, until Ctrl-C."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tdml.cli.options import AMOUNT, SECONDS, option
from tdml.core import JobError, TdmlError
from tdml_client.cli import job_file
from tdml_client.cli.remote import Target, on_a_network

if TYPE_CHECKING:
    from tdml_client.cli.screen import Screen
    from tdml_client.serving.service import Service

_COUNT = click.IntRange(1)
_SCALING_STEPS = {signal.SIGUSR1: 1, signal.SIGUSR2: -1} if hasattr(signal, "SIGUSR1") else {}
_SCALING_HELP = (
    "SIGUSR1 adds one, and SIGUSR2 takes one away."
    if _SCALING_STEPS
    else "To change it while serving, use Service.scale in Python."
)


@click.command()
@click.argument(
    "file", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=False
)
@option("--job", "job_id", type=int, help="Serve the model that this job trained.")
@option(
    "--name", help="The model's name in URLs. It is public.  [default: its class, or the job's]"
)
@option("--replicas", type=_COUNT, default=1, help=_SCALING_HELP)
@option("--max-replicas", type=_COUNT, help="[default: twice --replicas]")
@option("--stages", type=_COUNT, help="Trainers in each replica.  [default: 1]")
@option("--batch-size", type=_COUNT, help="The most rows in a batch.  [default: 32]")
@option("--rows-per-second", type=float, help="The most that one replica is paid for.")
@option("--arithmetic", type=click.Choice(["native", "portable", "portable-fast"]))
@option("--audit-rate", type=float, help="The share of batches to replay.  [default: 0.02]")
@option("--budget", type=AMOUNT, help="The most to spend.  [default: 1 ether]")
@option("--duration", type=SECONDS, help="[default: up to 24h, as far as the budget reaches]")
@option("--window", type=SECONDS, help="The time from one payment to the next.  [default: 60s]")
@option("--host", default="127.0.0.1", help="Any but loopback needs --access-token.")
@option("--port", type=click.IntRange(0, 65535), default=8080, help="0 takes a free one.")
@option("--access-token", "token", help="Callers must send it as a bearer token.")
@on_a_network
def serve(
    screen: "Screen", target: Target, file: Path | None, job_id: int | None, **settings: Any
) -> None:
    """Serve FILE's `model`, which takes rows like its `example`, or the model of a job.

    The gateway speaks the Open Inference Protocol. Ctrl-C ends the service.
    """
    if (file is None) == (job_id is None):
        raise click.UsageError("Give either a FILE that sets `model` and `example`, or --job ID.")
    client = target.connect()
    source: tuple[Any, Any] = _model_in(file) if file else (job_id, None)
    model, example = source
    with screen.busy("Uploading the model, then hiring its replicas"):
        service = client.serve(model, example=example, **settings)
    try:
        with _scaling_by_signals(screen, service):
            _show_start(screen, service)
            reason = service._until_ended()
    except KeyboardInterrupt:
        reason = None
    with screen.busy("Answering the last requests, and paying for the last window"):
        service.close()
    _show_end(screen, service)
    if reason:
        raise TdmlError(reason)


def _model_in(file: Path) -> tuple[Any, Any]:
    names = vars(job_file.run(file))
    if missing := [name for name in ("model", "example") if names.get(name) is None]:
        raise JobError(
            f"{file} sets no `{missing[0]}`. At its top level, write `model = ...` and "
            "`example = ...`, which is a few rows of the model's inputs."
        )
    return names["model"], names["example"]


@contextlib.contextmanager
def _scaling_by_signals(screen: "Screen", service: "Service") -> Iterator[None]:
    def scale(number: int, _frame: object) -> None:
        try:
            wanted = service._wanted + _SCALING_STEPS[signal.Signals(number)]
            service.scale(wanted, wait=False)
            screen.say(f"Going to {wanted} replica(s).")
        except TdmlError as error:
            screen.say((str(error), "yellow"))

    for number in _SCALING_STEPS:
        signal.signal(number, scale)
    try:
        yield
    finally:
        for number in _SCALING_STEPS:
            signal.signal(number, signal.SIG_IGN)


def _show_start(screen: "Screen", service: "Service") -> None:
    from tdml_client.cli.screen import count

    signature, hours = service._signature, service.duration / 3600
    screen.say(
        (f"Job {service.id}", "bold"),
        f"  serves on {count(service.replicas, 'replica')}, for at most {hours:.3g} h. "
        "Ctrl-C ends it.",
    )
    screen.say(("  POST    ", "dim"), (f"{service.url}/v2/models/{service.name}/infer", "bold"))
    for kind, specs in (("input", signature.inputs), ("output", signature.outputs)):
        for name, row in specs.items():
            screen.say((f"  {kind:8}", "dim"), f"{name}: {row.dtype}{[-1, *row.shape]}")
    screen.answer({"job": service.id, "url": service.url, "name": service.name})


def _show_end(screen: "Screen", service: "Service") -> None:
    from tdml_client.cli.screen import count, money

    for each in service.convictions:
        answered = count(len(each.requests), "request")
        screen.say((f"Convicted: {each.seat}", "bold red"), f", which had answered {answered}.")
    job = service._run._job
    screen.say(f"The service has ended, and cost {money(service.cost, job.currency)}.")
    if not job.settled:
        screen.say(f"`tdml status {job.id} --follow` collects the refund once it is due.")
