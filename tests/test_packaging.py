"""What pyproject.toml declares, against what the source needs."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [
    ROOT / path for path in SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
]
EXTRAS = SETTINGS["project"]["optional-dependencies"]
REQUIRED = [Requirement(line) for line in (*SETTINGS["project"]["dependencies"], *EXTRAS["s3"])]
OPTIONAL = [Requirement(line) for name in EXTRAS.keys() - {"dev", "s3"} for line in EXTRAS[name]]


def imported_modules():
    modules = set()
    for path in (path for package in PACKAGES for path in package.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    return modules - sys.stdlib_module_names - {package.name for package in PACKAGES}


def test_the_dependencies_are_what_the_source_imports():
    providers = packages_distributions()
    imported = {canonicalize_name(providers.get(name, [name])[0]) for name in imported_modules()}
    backends = {"coincurve"}  # eth-keys imports it
    optional = {canonicalize_name(each.name) for each in OPTIONAL}
    assert {canonicalize_name(each.name) for each in REQUIRED} == (imported | backends) - optional


def test_every_python_gets_one_native_signing_library():
    for version in ("3.11", "3.12", "3.13", "3.14"):
        names = {
            each.name
            for each in REQUIRED
            if each.marker is None or each.marker.evaluate({"python_version": version})
        }
        expected = "btclib-secp256k1" if version == "3.14" else "coincurve"
        assert names & {"btclib-secp256k1", "coincurve"} == {expected}


def test_the_pinned_versions_are_within_the_supported_ranges():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = (line.split("==") for line in lines if not line.startswith("#"))
    pinned = {canonicalize_name(name): version for name, version in pins}
    for each in (*REQUIRED, *OPTIONAL, *map(Requirement, EXTRAS["dev"])):
        assert each.specifier.contains(pinned[canonicalize_name(each.name)], prereleases=True), each
