"""The `tdml-node` command. Each subcommand imports what it needs when it runs, so help is quick."""

import click

from tdml.cli.options import Commands
from tdml_node.cli.account import account
from tdml_node.cli.deploying import deploy, upgrade
from tdml_node.cli.doctor import doctor
from tdml_node.cli.privacy import privacy
from tdml_node.cli.roles import server, trainer, validator
from tdml_node.cli.seats import resign
from tdml_node.cli.services import api, chain, up


@click.group(
    cls=Commands,
    commands=[
        *(up, chain, deploy, upgrade, trainer, server, validator, api),
        *(account, doctor, resign, privacy),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tdml")
def main() -> None:
    """Run a TDML node, or a whole test network.

    Each option is also a TDML_ variable, which can stand in a .env file in the current folder.
    """
