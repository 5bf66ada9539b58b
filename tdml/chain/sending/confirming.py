"""Seeing a mined transaction through to its confirmations, whatever reorgs come meanwhile."""

import logging
from collections.abc import Callable

from tdml.chain.connection import TransactionReceipt
from tdml.chain.errors import RevertError, UnreachableError
from tdml.chain.sender import Sender
from tdml.chain.sending.delivery import successful_receipt
from tdml.chain.watch import Watch
from tdml.core.retry import retry

_OUTAGE_SECONDS = 300.0

_log = logging.getLogger(__name__)


def send_confirmed(
    watch: Watch, sender: Sender | None, send: Callable[[], TransactionReceipt]
) -> TransactionReceipt:
    """Return once the ledger shows the call. Its logs may differ from those of the first receipt.

    It is called anew only if it can no longer take effect with its nonce, so it lands once.
    """
    while (receipt := await_confirmations(watch, sender, send())) is None:
        pass
    return receipt


def await_confirmations(
    watch: Watch, sender: Sender | None, receipt: TransactionReceipt
) -> TransactionReceipt | None:
    """The receipt that stands, or None if the transaction is lost for good."""
    while True:
        watch.catch_up(receipt.block)
        if sender is None or sender.connection.is_dev_chain:  # which has no reorgs
            return receipt
        if (present := _present_receipt(sender, receipt)) is None or present == receipt:
            return present
        receipt = present


def _present_receipt(sender: Sender, old: TransactionReceipt) -> TransactionReceipt | None:
    def find() -> TransactionReceipt | None:
        if successful_receipt(sender.connection, old.transaction) == old:
            return old
        _log.warning("A reorg has taken transaction %s out of its block.", old.transaction)
        try:
            return sender.resend(old.transaction)
        except RevertError:  # On the new branch it had no effect.
            return None

    return retry(find, on=UnreachableError, seconds=_OUTAGE_SECONDS, max_pause_seconds=2.0)
