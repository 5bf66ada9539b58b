import json

import click
from click.testing import CliRunner

from tdml_client.cli.screen import Screen
from tdml_client.cli.status import show_job


def status_of(job):
    """What `tdml status --json` says: its words, and its document."""
    command = click.command()(lambda: show_job(Screen(as_json=True), job))
    said = CliRunner().invoke(command, catch_exceptions=False)
    return " ".join(said.stderr.split()), json.loads(said.stdout)
