"""`tdml-node privacy`, and the options that it shares with `trainer`."""

import json
import time
from pathlib import Path

import click

from tdml.cli.options import json_option, option
from tdml.core import TdmlError
from tdml_node.cli.running import FOLDER, default_home
from tdml_node.privacy import DEFAULT_DELTA

delta_option = option(
    "--delta",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=DEFAULT_DELTA,
    help="The delta at which it counts epsilon, whatever a job's is.",
)
folder_option = option(
    "--privacy-folder",
    type=FOLDER,
    callback=lambda _context, _option, given: given or default_home("privacy"),
    help="Where the spent budgets are kept; by default ~/.local/share/tdml/privacy.",
)


@click.command()
@folder_option
@delta_option
@json_option
def privacy(privacy_folder: Path, delta: float, as_json: bool) -> None:
    """Show what each dataset has spent of its privacy. It is safe beside a running daemon."""
    from tdml.privacy.accounting import epsilon_of
    from tdml_node.privacy.accounts import AccountStore

    if not (store := AccountStore(privacy_folder)).was_begun():
        raise TdmlError(
            f"There are no privacy accounts in {privacy_folder}. Give the trainer's "
            "--privacy-folder, if it has its own."
        )
    with store.locked() as accounts:
        now, entries = time.time(), []
    for file in {each.account: digest for digest, each in accounts.files.items()}.values():
        files = accounts.files_with(file)
        paths = sorted(path for path, digest in accounts.paths.items() if digest in files)
        jobs = len({each.seat for each in accounts.charges if each.file in files})
        spent, held = (epsilon_of(accounts.history(file, at), delta) for at in (None, now))
        entries.append(
            {"paths": paths, "jobs": jobs, "epsilon": spent, "reserved": held, "delta": delta}
        )
        if not as_json:
            running = f", and {held:.3f} once its running jobs end" * (held > spent)
            click.echo(
                f"{', '.join(paths) or 'A file that was replaced'}: epsilon {spent:.3f} at delta "
                f"{delta:g} in {jobs} job(s){running}"
            )
    if as_json:
        click.echo(json.dumps(entries, indent=1))
