import os
import signal

import click
import pytest
from click.testing import CliRunner

from tdml_client.cli import main


@pytest.fixture
def signalled(monkeypatch):
    """Runs a `tdml` command that gets a signal, and another while it cleans up."""
    before = {each: signal.signal(each, signal.SIG_DFL) for each in (signal.SIGTERM, signal.SIGHUP)}
    monkeypatch.setattr(os, "isatty", lambda _: False)

    def run(first, second=None):
        @click.command()
        def command():
            try:
                signal.raise_signal(first)
            finally:
                if second:
                    signal.raise_signal(second)
                click.echo("cleaned up")

        monkeypatch.setitem(main.commands, "command", command)
        done = CliRunner().invoke(main, ["command"], catch_exceptions=False)
        return done.exit_code, done.output

    yield run
    for number, handler in before.items():
        signal.signal(number, handler)


def test_a_command_cleans_up_and_its_exit_code_names_the_signal(signalled):
    assert signalled(signal.SIGTERM) == (143, "cleaned up\n")
    assert signalled(signal.SIGHUP, signal.SIGHUP) == (129, "cleaned up\n")
    assert signal.getsignal(signal.SIGTERM) is signal.getsignal(signal.SIGHUP) is signal.SIG_DFL


def test_nohup_keeps_a_command_running(signalled):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert signalled(signal.SIGHUP) == (0, "cleaned up\n")
