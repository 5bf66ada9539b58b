"""Ledgers as named pieces of JSON, so that saving one again writes only the jobs that changed."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from tdml.chain.ledger import Ledger

_SOURCES = ("tdml.chain", "tdml.protocol")


def pieces_of(ledgers: Sequence[Ledger]) -> dict[str, object]:
    """A piece that has not changed since an earlier call is the same object as then."""
    pieces: dict[str, object] = {}
    for ledger, field, name, kind in _fields(ledgers):
        pieces[name] = value = getattr(ledger, field)
        if _holds_records(kind):
            pieces[name] = list(value)
            pieces |= {f"{name}/{key}": record for key, record in value.items()}
    return pieces


def restore(ledgers: Sequence[Ledger], pieces: Mapping[str, bytes]) -> None:
    """Fill new ledgers. Raises `KeyError` or `msgspec.DecodeError` if the pieces do not fit."""
    for ledger, field, name, kind in _fields(ledgers):
        if _holds_records(kind):
            keys = msgspec.json.decode(pieces[name])
            decode = _decoder(get_args(kind)[1]).decode
            setattr(ledger, field, {key: decode(pieces[f"{name}/{key}"]) for key in keys})
        else:
            setattr(ledger, field, _decoder(kind).decode(pieces[name]))


@cache
def code_digest(*packages: str) -> str:
    """Of the code that folds ledgers, with `packages`. What other code has derived is not used.

    Nobody then has to remember a version number when a transition or a record changes.
    """
    digest = hashlib.sha256()
    for name in sorted({*_SOURCES, *packages}):
        for source in sorted(Path(import_module(name).__file__ or "").parent.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _fields(ledgers: Sequence[Ledger]) -> Iterator[tuple[Ledger, str, str, Any]]:
    for index, ledger in enumerate(ledgers):
        for field, kind in get_type_hints(type(ledger)).items():
            yield ledger, field, f"{index}/{field}", kind


def _holds_records(kind: Any) -> bool:
    return get_origin(kind) is dict and isinstance(get_args(kind)[1], msgspec.StructMeta)


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=_counter)


def _counter(kind: Any, counts: object) -> object:
    if get_origin(kind) is not Counter:
        raise NotImplementedError
    return Counter(msgspec.convert(counts, dict[get_args(kind)[0], int]))  # type: ignore[misc]
