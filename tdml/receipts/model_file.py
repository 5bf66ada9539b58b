"""Checking a fetched model's file against the list of parts that the chain names."""

from tdml.core import Bytes, FormatError, digest_of
from tdml.core.blobs import DiscardedBlobs
from tdml.core.tensors import pack, unpack
from tdml.receipts.attachment import parts_with
from tdml.receipts.receipt import Receipt
from tdml.training.parts import Snapshot, write_parts
from tdml.training.spec import JobSpec


def match_model(spec: JobSpec, snapshot: Snapshot, model: Bytes, receipt: Receipt) -> None:
    """Raise `FormatError` unless the file and the receipt's constants are the snapshot's."""
    parts = parts_with(spec, unpack(model).keys() if receipt.adapter_only else None)
    names = {each.name for part in parts.values() for each in part.tensors}
    every = [t for t in spec.program.tensors if t.name in names or not receipt.adapter_only]
    listed = unpack(model, {key: each.spec for each in every for key in each.keys})
    tensors = unpack(receipt.constants, {each.name: each.spec for each in every if not each.keys})
    for each in every:
        if len({digest_of(pack({"": listed[key]})) for key in each.keys}) > 1:
            raise FormatError(f"The tied tensors {', '.join(each.keys)} differ.")
        if each.keys:
            tensors[each.name] = listed[each.keys[0]]
    if len(snapshot.parts) != len(spec.parts):
        raise FormatError("That one has another number of parts than the job.")
    found = write_parts(list(parts.values()), tensors, DiscardedBlobs())
    for (number, part), digest in zip(parts.items(), found, strict=True):
        if digest != snapshot.parts[number]:
            raise FormatError(f"They differ in the part that holds {part.tensors[0].name}.")
