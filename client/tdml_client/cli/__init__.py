"""The `tdml` command. Each command imports what it needs when it runs, so `--help` is instant."""

import click

from tdml.cli.options import Commands
from tdml.cli.signals import stopping_like_ctrl_c
from tdml_client.cli import local, quoting, remote, serving


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tdml")
def main() -> None:
    """Train and serve PyTorch models on machines you don't trust, and prove who cheated.

    Start with `tdml demo`. Every option is also a TDML_ variable, which a .env file may set.
    """
    click.get_current_context().with_resource(stopping_like_ctrl_c())


for _command in (*local.COMMANDS, quoting.quote, *remote.COMMANDS, serving.serve):
    main.add_command(_command)
