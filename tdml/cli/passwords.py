"""Where a command gets a keystore's password: a file, a variable, or the terminal."""

import os
import sys
from pathlib import Path

import click

from tdml.cli.options import UserPath, option
from tdml.core import TdmlError
from tdml.core.text import read_text

password_option = option(
    "--password-file",
    type=UserPath(dir_okay=False, path_type=Path),
    help="Its first line opens the keystore. Without it: TDML_PASSWORD, or a prompt.",
)


def given_password(password_file: Path | None) -> str | None:
    variable = os.environ.pop("TDML_PASSWORD", "")  # so that no child process inherits it
    if password_file:
        return read_password(password_file)
    return variable.removesuffix("\r") or None  # as a shell leaves it from a file with CRLF


def ask_password(keystore: Path) -> str:
    """Twice, if the keystore is yet to be made."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise TdmlError(f"{keystore} needs a password. Give --password-file, or set TDML_PASSWORD.")
    new = not keystore.exists()
    question = f"{'Choose a password' if new else 'Password'} for {keystore}"
    return str(click.prompt(question, hide_input=True, confirmation_prompt=new, err=True))


def read_password(path: str | Path) -> str:
    """The file's first line. Spaces are part of the password; the line ending is not."""
    return read_text(Path(path), "password file").partition("\n")[0]
