"""`tdml-node doctor`."""

import contextlib
import copy
import dataclasses
import json
import logging
import textwrap
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from tdml.cli.options import json_option, option
from tdml.core import TdmlError
from tdml_node.cli.defaults import default_workers
from tdml_node.cli.roles import server, trainer, validator
from tdml_node.workers.forkserver import ForkServer, require_fork

if TYPE_CHECKING:
    from tdml_node.doctor.report import Finding

_DAEMONS = {"trainer": trainer, "server": server, "validator": validator}
_ROLE = click.Choice(list(_DAEMONS))
_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}
_WIDTH, _INDENT = 100, " " * 29


@click.command()
@click.argument("named_role", metavar="[ROLE]", type=_ROLE, required=False)
@option("--role", type=_ROLE, help="By default that of the folder in --home, or else trainer.")
@option("--recent", type=click.IntRange(min=0), default=5, help="Jobs to explain beside open ones.")
@option("--strict", is_flag=True, help="Exit with 1 on a warning too.")
@json_option
def doctor(
    named_role: str | None,
    role: str | None,
    recent: int,
    strict: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Check a node, and say why it is not being hired.

    It checks each RPC URL, the clock, the numeric profile, the key, files and disk, the funds, and
    who can reach whom. Give it the daemon's own options and variables, as in
    `tdml-node doctor server --advertise HOST:PORT`. The daemon may be running or not.

    It changes nothing, sends no transaction and asks for no password. It exits with 1 if a check
    failed, and otherwise with 0.
    """
    require_fork("A node")
    role = named_role or role or _role_in(options) or "trainer"
    options, given = _options_of(role, options)
    lazy, s3 = role == "server", "://" in (options["store"] or "")
    with contextlib.closing(ForkServer.spawn("torch", lazy=lazy, s3=s3)) as forks:
        from tdml.protocol.terms import Role
        from tdml_node.doctor.examination import Request, examine
        from tdml_node.doctor.report import Report, Status

        for name in ("tdml", "tdml_node"):  # whatever they would warn of is a finding
            logging.getLogger(name).addHandler(logging.NullHandler())
        report = Report() if as_json else Report(_Printer())
        examine(report, Request(Role(role), options, given, recent), forks)
    failed, warnings = report.count(Status.FAILED), report.count(Status.WARNING)
    ok = not (failed or (strict and warnings))
    if as_json:
        findings = list(map(dataclasses.asdict, report.findings))
        counts = {"failed": failed, "warnings": warnings}
        click.echo(json.dumps({"ok": ok, "role": role, **counts, "findings": findings}))
    else:
        click.echo(f"\nAs a {role}: {failed} failed, {warnings} warning(s).")
    if not ok:
        raise SystemExit(1)


def _daemon_options() -> list[click.Parameter]:
    """Those of all three roles, so that one which a daemon gains is known here too."""
    found: dict[str | None, click.Parameter] = {}
    for each in (param for command in _DAEMONS.values() for param in command.params):
        found.setdefault(each.name, copy.copy(each))
    found["contract"].callback = None  # looking for it needs the chain, which may be the fault
    return list(found.values())


doctor.params += _daemon_options()


def _role_in(options: dict[str, Any]) -> str | None:
    from tdml_node.runtime.folder import NodeFolder

    if (home := options["home"]) is None:
        return None
    with contextlib.suppress(TdmlError):  # the check of its files says so
        role = NodeFolder(home / "1" if options["replica"] else home).role()
        return role if role in _DAEMONS else None
    return None


def _options_of(role: str, options: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Also the names of those that were given. As a daemon does, it ignores others' variables."""
    source = click.get_current_context().get_parameter_source
    own = {each.name for each in _DAEMONS[role].params}
    for each in doctor.params:
        typed = each.name in options and source(each.name) is ParameterSource.COMMANDLINE
        if typed and each.name not in own:
            raise click.UsageError(
                f"A {role} has no {each.opts[0]}. Name the role, as in `tdml-node doctor server`."
            )
    kept = {name: value for name, value in options.items() if name in own}
    given = {name for name in kept if source(name) is not ParameterSource.DEFAULT}
    if role == "server":
        kept |= {"device": "cpu", "threads": 1}
    if role == "validator":
        kept["workers"] = kept["workers"] or default_workers()
    return kept, given


class _Printer:
    """Shows each finding as it comes, since some checks wait for the network."""

    def __init__(self) -> None:
        self._about: str | None = None

    def __call__(self, finding: "Finding") -> None:
        if finding.about != self._about:
            gap = "" if self._about is None else "\n"
            click.secho(gap + (finding.about or "This machine"), bold=True)
            self._about = finding.about
        status = click.style(f"{finding.status:8}", fg=_COLOURS.get(finding.status))
        click.echo(f"  {status} {finding.check:17} {_wrapped(finding.text)}")
        if finding.way_out:
            click.echo(_INDENT + _wrapped(f"-> {finding.way_out}"))


def _wrapped(text: str) -> str:
    width = _WIDTH - len(_INDENT)
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return f"\n{_INDENT}".join(lines)
