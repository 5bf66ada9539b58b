"""A node's password, and the refusal of play-money ones where money may be real."""

from pathlib import Path

from tdml.cli.passwords import ask_password, given_password
from tdml.errors import TdmlError


def password_for(keystore: Path, password_file: Path | None, *, play_money: bool) -> str:
    """The password that opens `keystore`, or that will protect it if it does not exist yet."""
    from tdml.crypto.keys import is_throwaway
    from tdml_node.settings import DEV_PASSWORD

    new = not keystore.exists()
    throwaway = not new and is_throwaway(keystore)
    if throwaway and not play_money:
        raise TdmlError(
            f"{keystore} is a dev key: it was made for play money, and its password protects "
            "nothing. Give another --home, where a new key will be made."
        )
    if (password := given_password(password_file)) is None:
        password = DEV_PASSWORD if play_money and (new or throwaway) else ask_password(keystore)
    if not password and new:
        raise TdmlError(f"The first line of {password_file} is empty. Put the password there.")
    if password == DEV_PASSWORD and not play_money:
        raise TdmlError("That is the dev chain's password, which everyone knows. Choose another.")
    return password
