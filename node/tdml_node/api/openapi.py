"""Describes TDML's records to OpenAPI, which FastAPI can do only for pydantic's types."""

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise
from typing import Any

import msgspec

from tdml.core import Record
from tdml_node.api import schemas

_REFERENCE = "#/components/schemas/{name}"


def described(kind: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """The schema of `kind`, and by name those that it refers to."""
    (schema,), components = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    for component in components.values():
        record = getattr(schemas, component["title"].partition("[")[0], None)
        for name, field in component.get("properties", {}).items():
            of_type = field.get("anyOf", [field])[0].pop("description", None)
            field["description"] = " ".join(filter(None, [_notes(record).get(name), of_type]))
    return schema, components


@cache
def _notes(record: type[Record] | None) -> dict[str, str]:
    """The docstring below each field, which Python keeps only in the source."""
    if record is None or record is Record:
        return {}
    lines = next(each for each in _classes(record.__module__) if each.name == record.__name__).body
    notes = dict(_notes(record.__base__))
    for pair in pairwise(lines):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(note))):
                notes[name] = " ".join(note.split())
    return notes


@cache
def _classes(module: str) -> list[ast.ClassDef]:
    source = inspect.getsource(sys.modules[module])
    return [each for each in ast.parse(source).body if isinstance(each, ast.ClassDef)]
