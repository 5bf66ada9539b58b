import os
import signal
from unittest.mock import MagicMock

import click
import pytest
from click.testing import CliRunner

from tdml_client.cli import local, main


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


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGTERM, 130), (signal.SIGHUP, 129)])
def test_a_command_with_a_local_network_exits_as_the_first_release_did(
    signalled, monkeypatch, number, exit_code
):
    network = MagicMock()
    network.__enter__.side_effect = lambda _: signal.raise_signal(number)
    monkeypatch.setattr(local, "_new_network", lambda _: network)
    monkeypatch.setattr("tdml_client.demo.Digits", MagicMock())
    assert CliRunner().invoke(main, ["demo"], catch_exceptions=False).exit_code == exit_code


def test_nohup_keeps_a_command_running(signalled):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert signalled(signal.SIGHUP) == (0, "cleaned up\n")
