"""Kernels, operators and backends register themselves when their modules are imported."""

import importlib
import pkgutil
from functools import cache


@cache
def import_all(package: str) -> None:
    """Import the modules of a package below this one, but not its own packages."""
    parent = importlib.import_module(f"{__package__}.{package}")
    for module in pkgutil.iter_modules(parent.__path__):
        if not module.ispkg:
            importlib.import_module(f"{parent.__name__}.{module.name}")
