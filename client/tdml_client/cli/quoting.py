"""`tdml quote`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from tdml.core.units import format_bytes
from tdml_client.cli import job_file as job_files
from tdml_client.cli.remote import Target, on_a_network

if TYPE_CHECKING:
    from tdml_client.cli.screen import Screen

_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60))


@click.command()
@job_files.argument
@on_a_network
def quote(screen: "Screen", target: Target, job_file: Path) -> None:
    """Print what JOB_FILE's `job` would cost on a network, and take. Nothing is paid."""
    from tdml_client.cli.screen import money_column, table

    client, job = target.connect(), job_files.load(job_file)
    with screen.busy("Exporting the model and reading the data"):
        found = client.quote(job)
    for warning in found.warnings:
        screen.say((warning, "yellow"))
    lines, currency = table("quote", ">", ""), found.currency
    total, bond, *costs = money_column([found.cost, found.bond, *found.costs.values()], currency)
    lines.add_row("cost", total, "plus gas; the rest of the budget is refunded")
    for name, cost in zip(found.costs, costs, strict=True):
        lines.add_row(f"  {name}", cost, "")
    lines.add_row("time", _duration(found.seconds), "an estimate")
    lines.add_row("round_timeout", f"{found.round_timeout:,} s", "")
    lines.add_row("upload", format_bytes(found.upload_bytes), "")
    lines.add_row("disk", format_bytes(found.disk_bytes), "on this machine")
    lines.add_row("bond", bond, "what each hired node stands to lose")
    private = ("epsilon", "delta") if found.epsilon is not None else ()
    if private:
        remark = f"at most, for each member, at delta {found.delta:g}"
        lines.add_row("epsilon", f"{found.epsilon:g}", remark)
    screen.show(lines)
    plain = ("seconds", "upload_bytes", "disk_bytes", "round_timeout", "warnings", *private)
    screen.answer(
        {"cost": str(found.cost), "bond": str(found.bond), "currency": currency.symbol}
        | {"costs": {name: str(cost) for name, cost in found.costs.items()}}
        | {name: getattr(found, name) for name in plain}
    )


def _duration(seconds: float) -> str:
    unit, size = next((each for each in _UNITS if seconds >= 2 * each[1]), ("s", 1))
    return f"{max(1, round(seconds / size)):,} {unit}"
