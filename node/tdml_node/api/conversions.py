"""What the views of jobs, rounds and nodes have in common."""

from typing import TypeVar

from tdml.core import Record
from tdml.protocol.metadata import listing_of
from tdml.protocol.state import NodeState, Stamp
from tdml_node.api import schemas
from tdml_node.api.entries import as_json, source

R = TypeVar("R", bound=Record)


def view(kind: type[R], shown: object, **given: object) -> R:
    """Each field of `kind` that is not given is `shown`'s of the same name."""
    names = (name for name in kind.__struct_fields__ if name not in given)
    return kind(**{name: as_json(name, getattr(shown, name)) for name in names}, **given)


def source_if(at: Stamp | None) -> schemas.Source | None:
    return source(at) if at else None


def hardware_of(node: NodeState) -> schemas.Hardware | None:
    listing = listing_of(node)
    return view(schemas.Hardware, listing.hardware) if listing else None
