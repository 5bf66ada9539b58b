"""The commands that act on a running network, named by `--rpc-url` and `--contract`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tdml.cli.options import (
    ADDRESS,
    confirmations_option,
    contract_option,
    json_option,
    max_fee_option,
    option,
    rpc_url_option,
)
from tdml.cli.passwords import ask_password, given_password, password_option
from tdml.core import TdmlError
from tdml_client.cli import job_file as job_files

if TYPE_CHECKING:
    from tdml_client.cli.screen import Screen
    from tdml_client.client import Client
    from tdml_client.job import Job
    from tdml_client.run import Run

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

_job_argument = click.argument("job_id", metavar="JOB", type=int)
_follow_option = option("--follow", "-f", is_flag=True, help="Show each round, to the end.")


@dataclass(frozen=True)
class Target:
    rpc_url: str
    contract: str
    keystore: Path | None
    password_file: Path | None
    max_fee_wei: int | None
    confirmations: int | None

    def connect(self) -> "Client":
        """The client is closed when the command ends."""
        from tdml_client.client import Client

        password = given_password(self.password_file)
        if self.keystore and password is None:
            password = ask_password(self.keystore)
        client = Client(
            self.rpc_url,
            self.contract,
            self.keystore,
            password=password,
            max_fee=self.max_fee_wei,
            confirmations=self.confirmations,
        )
        return click.get_current_context().with_resource(client)


def on_a_network(command: Callable[..., None]) -> Callable[..., None]:
    """Turn the options that these commands share into their first two arguments."""

    @rpc_url_option
    @max_fee_option
    @confirmations_option
    @contract_option
    @option("--keystore", type=_FILE, help="Your account. The dev chain has one by default.")
    @password_option
    @json_option
    @functools.wraps(command)
    def call(as_json: bool, **options: Any) -> None:
        from tdml_client.cli.screen import Screen

        names = ("rpc_url", "contract", "keystore", "password_file", "max_fee_wei", "confirmations")
        target = Target(*(options.pop(name) for name in names))
        command(Screen(as_json), target, **options)

    return call


def post(screen: "Screen", client: "Client", job: "Job") -> "Run":
    with screen.busy("Exporting the model, then encrypting and uploading it with the data"):
        run = client.submit(job)
    escrow = run._job.currency.format(run._job.budget)
    screen.say((f"Job {run.id}", "bold"), f"  posted, {escrow} in escrow")
    return run


def _read_round(_context: object, _option: object, text: str | None) -> int | str | None:
    if text is None or text in ("best", "last"):
        return text
    try:
        return int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a round. Give a number, best or last.") from None


def _follow(screen: "Screen", run: "Run") -> None:
    from tdml_client.cli import progress, status

    if run._is_service:
        with screen.busy("Waiting until the service has ended, and is settled"):
            job = run._waiter.settled()
        status.show_job(screen, job)
        return
    try:
        result = progress.follow(screen, run)
    except KeyboardInterrupt:
        screen.say(f"Job {run.id} goes on without you. `tdml cancel {run.id}` ends it.")
        raise
    screen.say(f"`tdml fetch {run.id}` writes the model.")
    screen.answer(progress.result_document(run.id, result))
    if result.status != "completed":
        raise SystemExit(1)


@click.command()
@job_files.argument
@_follow_option
@on_a_network
def submit(screen: "Screen", target: Target, job_file: Path, follow: bool) -> None:
    """Send JOB_FILE's `job` to a network, and put its budget in escrow."""
    client = target.connect()
    run = post(screen, client, job_files.load(job_file))
    if follow:
        _follow(screen, run)
    else:
        screen.say(f"`tdml status {run.id} --follow` shows its progress.")
        screen.answer({"job": run.id})


@click.command()
@click.argument("job_id", metavar="[JOB]", type=int, required=False)
@_follow_option
@on_a_network
def status(screen: "Screen", target: Target, job_id: int | None, follow: bool) -> None:
    """Show how JOB stands, or list the network's jobs."""
    from tdml_client.cli.status import read_job, read_jobs, show_job, show_jobs

    if job_id is None:
        if follow:
            raise click.UsageError("Say which job to follow: tdml status JOB --follow")
        show_jobs(screen, read_jobs(target.rpc_url, target.contract, target.confirmations))
    elif follow:
        _follow(screen, target.connect().attach(job_id))
    else:
        show_job(screen, read_job(target.rpc_url, target.contract, job_id, target.confirmations))


@click.command()
@_job_argument
@option(
    "--output",
    "-o",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write.  [default: tdml-job-JOB]",
)
@option("--evidence", is_flag=True, help="Add what `tdml verify --replay` needs, rows included.")
@option(
    "--round",
    metavar="N|best|last",
    callback=_read_round,
    help="Whose model to write; best has the lowest validation loss.  [default: the job's keep]",
)
@option("--adapter-only", is_flag=True, help="Leave out the frozen base of a peft model.")
@on_a_network
def fetch(
    screen: "Screen",
    target: Target,
    job_id: int,
    output: Path | None,
    evidence: bool,
    round: int | str | None,
    adapter_only: bool,
) -> None:
    """Write JOB's model as safetensors, with its receipt."""
    run = target.connect().attach(job_id)
    folder = output or Path(f"tdml-job-{job_id}")
    with screen.busy("Downloading"):
        number = run._fetch(folder, evidence, round, adapter_only)
    model = str(folder / "model.safetensors")
    screen.say(
        "Wrote ",
        (model, "bold"),
        f", from round {number}. `tdml verify {folder}` checks it against the chain.",
    )
    screen.answer({"job": job_id, "folder": str(folder), "model": model, "round": number})


@click.command()
@_job_argument
@on_a_network
def cancel(screen: "Screen", target: Target, job_id: int) -> None:
    """End JOB once its open round is over. What is not spent is refunded."""
    from tdml_client.cli.status import show_job

    run = target.connect().attach(job_id)
    was_over = not run._job.running
    run.cancel()
    show_job(screen, job := run._job)
    if was_over:
        screen.say(f"Job {job_id} was already over, so there was nothing to cancel.")
    if not job.settled:
        screen.say(f"`tdml status {job_id} --follow` collects the refund once it is due.")


@click.command()
@_job_argument
@click.argument("round", type=click.IntRange(1))
@option("--seat", type=ADDRESS, help="Dispute this node's verdict, and not the aggregate.")
@option(
    "--attempt", type=click.IntRange(1), help="Which attempt at the round.  [default: the last]"
)
@on_a_network
def appeal(
    screen: "Screen", target: Target, job_id: int, round: int, seat: str | None, attempt: int | None
) -> None:
    """Dispute a ROUND of JOB before its panel. Losing costs the appeal bond."""
    run = target.connect().attach(job_id)
    if not run._job.terms.has_panel:
        raise TdmlError(
            f"Job {job_id} has no panel, so nothing in it can be appealed. Such a job is settled "
            "with no appeal window."
        )
    if run._job.settled:
        raise TdmlError(f"Job {job_id} is settled, so it is too late to appeal.")
    with screen.busy("The panel is replaying the evidence"):
        ruling = run.appeal(round, seat, attempt=attempt)
    meanings = {
        "upheld": "the validator was right, and the appeal bond is lost",
        "overturned": "the evidence contradicts the validator, and the cheat loses its bond",
        "restored": "the validator could not produce the evidence",
        "dismissed": "the panel could not tell",
    }
    screen.say((ruling.capitalize(), "bold"), f": {meanings[ruling]}.")
    screen.answer({"job": job_id, "round": round, "seat": seat, "ruling": ruling})


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@option("--replay", is_flag=True, help="Train every round again. It needs `fetch --evidence`.")
@option("--device", default="cpu", help="Where to replay: cpu or cuda.")
@rpc_url_option
@option("--contract", type=ADDRESS, help="The jobs contract.  [default: the receipt's]")
@confirmations_option
@json_option
def verify(
    folder: Path,
    replay: bool,
    device: str,
    rpc_url: str,
    contract: str | None,
    confirmations: int | None,
    as_json: bool,
) -> None:
    """Check a fetched FOLDER against the chain. Exits with 1 if it fails."""
    from msgspec import structs

    from tdml_client import verification
    from tdml_client.cli.screen import Screen

    screen = Screen(as_json)
    with screen.busy("Verifying"):
        found = verification.verify(
            folder, rpc_url, contract, replay=replay, device=device, confirmations=confirmations
        )
    for note in found.notes:
        screen.say(note)
    for problem in found.problems:
        screen.say((problem, "red"))
    screen.say(("Verified.", "bold green") if found.ok else ("Not verified.", "bold red"))
    screen.answer(structs.asdict(found))
    if not found.ok:
        raise SystemExit(1)


COMMANDS = (submit, status, fetch, cancel, appeal, verify)
