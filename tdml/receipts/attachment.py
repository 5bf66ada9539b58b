"""What a client stores with its job, so that any machine can deliver the model as it asked."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from tdml.core import Bytes, FormatError, decode, digest_of, encode
from tdml.core.records import OpenRecord
from tdml.core.tensors import pack, unpack
from tdml.receipts.layout import (
    ADAPTER_FILE,
    ATTACHMENT_FILE,
    EVIDENCE_FOLDER,
    MODEL_FILE,
    RECEIPT_FILE,
)
from tdml.receipts.saved_json import decode_saved
from tdml.training.parts import Part
from tdml.training.spec import JobSpec

ReadFile = Callable[[str], Bytes | None]
"""A file of a fetched folder, or None if it has none of that name."""

_PLAIN_NAME = re.compile(r"(?:\w[\w -]{0,99}/){0,2}\w(?:[\w .-]{0,98}\w)?")
_RESERVED = (ATTACHMENT_FILE, EVIDENCE_FOLDER, MODEL_FILE, RECEIPT_FILE)


class Attachment(OpenRecord, frozen=True):
    keep: str = "last"
    files: dict[str, bytes] = {}  # noqa: RUF012
    """What `from_pretrained` reads beside the weights, such as the config and the tokenizer."""
    checkpoint: dict[str, str] = {}  # noqa: RUF012
    """For a whole pretrained model, each key of its checkpoint, and that of the state dict."""
    adapters: dict[str, dict[str, str]] = {}  # noqa: RUF012
    """The same for each adapter of a peft model, by the name of its file."""

    @property
    def adapter_keys(self) -> set[str]:
        """Those of the state dict."""
        return {key for keys in self.adapters.values() for key in keys.values()}

    @staticmethod
    def read(data: Bytes, spec: JobSpec) -> "Attachment":
        """Its names are safe to write under a folder, and its keys are the model's."""
        attachment = decode(data, Attachment)
        for name in (*attachment.files, *attachment.adapters):
            if not is_plain_name(name):
                raise FormatError(f"The job's attachment has the unsafe file name {name[:80]!r}.")
        known = {key for tensor in spec.program.tensors for key in tensor.keys}
        for keys in (attachment.checkpoint, *attachment.adapters.values()):
            if unknown := set(keys.values()) - known:
                raise FormatError(
                    f"The job's attachment names {min(unknown)[:80]!r}, which its model lacks."
                )
        return attachment


def parts_with(spec: JobSpec, keys: Collection[str] | None) -> dict[int, Part]:
    """By number, all that training changes and those that hold any of the keys. None is all."""
    return {
        number: part
        for number, part in enumerate(spec.parts)
        if keys is None or part.mutable or any(k in keys for t in part.tensors for k in t.keys)
    }


def is_plain_name(name: str) -> bool:
    """Whether it stays within a folder, and clear of the files that a receipt rests on."""
    return bool(_PLAIN_NAME.fullmatch(name)) and name.partition("/")[0].lower() not in _RESERVED


def check_files(spec: JobSpec, model: Bytes, read: ReadFile) -> tuple[list[str], list[str]]:
    """The problems and the notes. A config is its owner's to edit, but weights are not."""
    if spec.attachment is None:
        return [], []
    if (data := read(ATTACHMENT_FILE)) is None:
        if read(ADAPTER_FILE) is not None:
            return [f"{ADAPTER_FILE} cannot be checked without {ATTACHMENT_FILE}."], []
        return [], [f"There is no {ATTACHMENT_FILE}, so no file but {MODEL_FILE} was checked."]
    if digest_of(data) != spec.attachment:
        with suppress(FormatError):
            data = encode(decode_saved(data, Attachment))
    if digest_of(data) != spec.attachment:
        return [f"{ATTACHMENT_FILE} is not what the client stored with the job."], []
    try:
        attachment = Attachment.read(data, spec)
    except FormatError as error:
        return [str(error)], []
    state_dict = unpack(model) if attachment.adapters else {}
    if lacking := attachment.adapter_keys - state_dict.keys():
        return [f"{MODEL_FILE} lacks {min(lacking)[:80]!r}, which is part of the adapter."], []
    problems = [
        f"{name} does not hold the adapter of {MODEL_FILE}."
        for name, keys in attachment.adapters.items()
        if (held := read(name)) is not None
        and not _holds(held, {key: state_dict[source] for key, source in keys.items()})
    ]
    notes = [
        f"{name} is missing, or has been changed since the job was submitted."
        for name, content in attachment.files.items()
        if read(name) != content
    ]
    return problems, notes


def _holds(data: Bytes, tensors: Mapping[str, Tensor]) -> bool:
    try:
        return digest_of(pack(load(bytes(data)))) == digest_of(pack(tensors))
    except (SafetensorError, FormatError, KeyError, RuntimeError):
        return False
