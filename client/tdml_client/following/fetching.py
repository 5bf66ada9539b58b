"""Writing a fetched folder: the model, its receipt, what loads it, and the evidence."""

import contextlib
import logging
from pathlib import Path

from tdml.core import MissingBlobError, TdmlError
from tdml.core.files import write_output
from tdml.core.tensors import pack
from tdml.protocol.settlement import discredited
from tdml.protocol.state import JobState
from tdml.receipts.evidence import Piece, walk_evidence
from tdml.receipts.layout import ATTACHMENT_FILE, MODEL_FILE, RECEIPT_FILE
from tdml.receipts.privacy import last_updates
from tdml.receipts.receipt import (
    Documents,
    build_receipt,
    good_rounds,
    model_of,
    reports_of,
    wanted_documents,
)
from tdml.services.job_vaults import FOLDS, MODELS, REPORTS, SPEC, shard_name, work_name
from tdml_client.evidence import PlainBlobs, evidence_in
from tdml_client.following.downloads import Downloads, state_dict_of
from tdml_client.pretrained import write_attached

_log = logging.getLogger("tdml")


def write_folder(
    downloads: Downloads,
    job: JobState,
    folder: Path,
    number: int,
    *,
    evidence: bool,
    adapter_only: bool,
) -> None:
    """Write a good round's model and its receipt first, so that lost evidence costs neither."""
    if fallen := discredited(job):
        _log.warning(
            "Job %d: the aggregate of round %d fell on appeal. Fetching a model from before it.",
            *(job.id, fallen.round),
        )
    round = number if number < good_rounds(job) else None
    keys = downloads.attachment.adapter_keys if adapter_only else None
    if adapter_only and not keys:
        raise TdmlError(f"Job {job.id} has no peft adapter to fetch alone. Fetch its whole model.")
    tensors, spec = downloads.tensors(model_of(job, round), keys), downloads.spec
    state_dict = state_dict_of(spec, tensors)
    write_output(folder / MODEL_FILE, pack(state_dict))
    unlisted = (each.name for each in spec.program.tensors if not each.keys)
    constants = {name: tensors[name] for name in unlisted if name in tensors}
    documents = _documents(downloads, job, round)
    receipt = build_receipt(
        *(downloads.domain, job, spec, documents, b"".join(pack(constants))),
        evidence=evidence,
        round=round,
        adapter_only=adapter_only,
    )
    write_output(folder / RECEIPT_FILE, receipt.to_bytes())
    if spec.attachment and (data := downloads.blob(FOLDS, spec.attachment)):
        write_output(folder / ATTACHMENT_FILE, data)
        write_attached(folder, downloads.attachment, state_dict)
    del tensors, state_dict
    if evidence:
        _write_evidence(downloads, job, documents, round, evidence_in(folder))


def _documents(downloads: Downloads, job: JobState, round: int | None) -> Documents:
    spec, model, *reports = wanted_documents(job, round)
    documents, vaults = {}, {spec: SPEC, model: MODELS} | dict.fromkeys(reports, REPORTS)
    for digest, vault in vaults.items():
        if (data := downloads.blob(vault, digest)) is None:
            _log.warning("Job %d: the validator withholds the report %s.", job.id, digest)
        else:
            documents[digest] = data.decode(errors="replace")
    if downloads.spec.recipe.privacy:
        documents |= downloads.updates(last_updates(reports_of(job, documents, round)).values())
    return documents


def _write_evidence(
    downloads: Downloads, job: JobState, documents: Documents, round: int | None, kept: PlainBlobs
) -> None:
    withheld = []

    def copy(piece: Piece) -> bytearray | None:
        with contextlib.suppress(MissingBlobError):
            return kept.get(piece.digest)
        # Not kept, or it would be on the disk twice.
        if (data := downloads.blob(_vault_of(piece), piece.digest, keep=False)) is None:
            withheld.append(piece.label)
        else:
            kept.put(data)
        return data

    walk_evidence(job, downloads.spec, documents, copy, round)
    if withheld:
        raise TdmlError(
            f"The model and its receipt are written, but the validator withholds "
            f"{len(withheld)} blob(s) of evidence. {withheld[0]} is the first. "
            "Appeal that round's aggregate while the window is open."
        )


def _vault_of(piece: Piece) -> str:
    if piece.attempt:
        return work_name(piece.attempt)
    return {"model": MODELS, "fold": FOLDS, "shard": shard_name(piece.pipeline)}[piece.kind]
