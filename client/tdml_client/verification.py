"""Checking a fetched folder against the chain. It needs no key, and never calls the validator."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from tdml.chain.connection import ChainError, Connection, UnreachableError
from tdml.chain.contracts import Contracts
from tdml.chain.reading.job_logs import confirmed_block, fold_job, read_logs_of_job
from tdml.chain.upgrades import find_deployments
from tdml.core import FormatError, MissingBlobError, TdmlError
from tdml.proof.executor import InlineExecutor
from tdml.protocol.state import JobState
from tdml.receipts.layout import MODEL_FILE, RECEIPT_FILE
from tdml.receipts.receipt import Receipt
from tdml.receipts.verification import Folder, Verification, check_folder
from tdml_client.evidence import has_evidence, open_evidence, read_whole
from tdml_client.torch_lock import TORCH_LOCK

__all__ = ["Verification", "verify"]


def verify(
    folder: Path,
    rpc_url: str | Sequence[str],
    contract: str | None = None,
    *,
    replay: bool = False,
    device: str = "cpu",
    confirmations: int | None = None,
) -> Verification:
    """Check what `Run.fetch` wrote. With `replay`, also train every round again on `device`.

    It waits until the receipt's block has `confirmations`, whose default is that of `Client`.
    Whatever is wrong with the folder or the job is in `problems`. It raises `TdmlError` only when
    there is no receipt, no chain at `rpc_url`, no contract at `contract`, or no RPC node that has
    all the job's logs.
    """
    folder = Path(folder)
    if not (folder / RECEIPT_FILE).is_file():
        raise TdmlError(f"There is no {RECEIPT_FILE} in {folder}. `tdml fetch` writes one.")
    try:
        receipt = Receipt.read(read_whole(folder / RECEIPT_FILE))
    except FormatError as error:
        return Verification.failed(f"Cannot read {RECEIPT_FILE}. {error}")
    connection = Connection(rpc_url)
    try:
        contracts = Contracts(connection, contract or receipt.domain.contract)
        if contracts.domain != receipt.domain:  # it may be from before an upgrade, or after
            known = find_deployments(connection, contracts.address)
            contracts = next((each for each in known if each.domain == receipt.domain), contracts)
    except ChainError as error:
        if contract or isinstance(error, UnreachableError):
            raise
        return Verification.failed(f"The receipt is not from this chain. {error}")
    if contracts.domain != (named := receipt.domain):
        return Verification.failed(
            f"The receipt is for the contract {named.contract} on chain {named.chain_id}, and "
            f"this is {contracts.address} on chain {connection.chain_id}."
        )
    then, now = _read_job(contracts, receipt, confirmations)
    if then is None or now is None:
        return Verification.failed(
            f"The chain had no job {receipt.job} at block {receipt.as_of.block}."
        )
    try:
        model = read_whole(folder / MODEL_FILE)
    except MissingBlobError as error:
        return Verification.failed(str(error))
    evidence, read_file = partial(open_evidence, folder), partial(_read_if_there, folder)
    held = Folder(receipt, model, evidence, read_file, has_evidence(folder))
    with TORCH_LOCK, _torch_settings_kept(device):
        found = check_folder(held, then, now, InlineExecutor(device), replay=replay)
    if contract:
        return found
    # An upgraded network goes by its first address, so comparing the two by eye would mislead.
    caution = (
        f"The contract {named.contract} is the receipt's own choice. If someone else fetched the "
        "folder, verify it again with your network's address as --contract."
    )
    return structs.replace(found, notes=(*found.notes, caution))


def _read_if_there(folder: Path, name: str) -> bytearray | None:
    return read_whole(folder / name) if (folder / name).is_file() else None


def _read_job(
    contracts: Contracts, receipt: Receipt, confirmations: int | None = None
) -> tuple[JobState | None, JobState | None]:
    """The job as of the receipt's block, and as of now. No cache is trusted for either."""
    connection, then = contracts.connection, receipt.as_of.block
    now = confirmed_block(connection, confirmations, min(then, connection.head().number))
    logs = read_logs_of_job(contracts, receipt.job)
    return fold_job(contracts, logs, min(then, now)), fold_job(contracts, logs, now)


@contextmanager
def _torch_settings_kept(device: str) -> Iterator[None]:
    """Replay pins threads and algorithms and seeds generators, and the process is the caller's."""
    threads, strict = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    cudnn: Any = torch.backends.cudnn
    # Reading `allow_tf32` raises if the caller has set one of these.
    benchmark, precisions = cudnn.benchmark, (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
    cards = range(0 if device == "cpu" else torch.cuda.device_count())
    try:
        with torch.random.fork_rng(devices=cards):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(strict, warn_only=lenient)
        cudnn.benchmark, cudnn.allow_tf32 = benchmark, "tf32" in precisions
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = precisions
