"""Where a keystore's password comes from: a file, a variable, or the person at the terminal."""

import os
import sys
from pathlib import Path

import click

from tdml.commandline import option
from tdml.errors import TdmlError
from tdml_node.cli.running import FILE

password_option = option(
    "--password-file",
    type=FILE,
    help="Its first line opens the keystore. Without it: TDML_PASSWORD, or a prompt.",
)


def password_for(keystore: Path, password_file: Path | None, *, play_money: bool) -> str:
    """The password that opens `keystore`, or that will protect it if it does not exist yet."""
    from tdml.wire.keys import is_throwaway, read_password
    from tdml_node.settings import DEV_PASSWORD

    new = not keystore.exists()
    throwaway = not new and is_throwaway(keystore)
    if throwaway and not play_money:
        raise TdmlError(
            f"{keystore} is a dev key: it was made for play money, and its password protects "
            "nothing. Give another --home, where a new key will be made."
        )
    variable = os.environ.pop("TDML_PASSWORD", "")  # so that no child process inherits it
    if password_file:
        password = read_password(password_file)
        if not password and new:
            raise TdmlError(f"The first line of {password_file} is empty. Put the password there.")
    elif variable:
        password = variable.removesuffix("\r")  # as a shell leaves it from a file with CRLF
    elif play_money and (new or throwaway):
        password = DEV_PASSWORD
    elif sys.stdin and sys.stdin.isatty():
        question = f"{'Choose a password' if new else 'Password'} for {keystore}"
        password = click.prompt(question, hide_input=True, confirmation_prompt=new, err=True)
    else:
        raise TdmlError(f"{keystore} needs a password. Give --password-file, or set TDML_PASSWORD.")
    if password == DEV_PASSWORD and not play_money:
        raise TdmlError("That is the dev chain's password, which everyone knows. Choose another.")
    return password
