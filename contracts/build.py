"""Compile the contracts into tdml/chain/v2/artifacts, or with --check prove that they match."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import solcx

HERE = Path(__file__).resolve().parent
ARTIFACTS = HERE.parent / "tdml" / "chain" / "v2" / "artifacts"
LIBRARIES = ("Panels", "Settlement", "Lifecycle", "Hiring", "Rounds", "Judging", "Remedies")
NAMES = ("Registry", *LIBRARIES, "Appeals", "Jobs")
ARTIFACT_VERSION = 1
MAX_CODE_BYTES = 24_576  # EIP-170

SETTINGS = {
    "evmVersion": "cancun",  # The default is newer than py-evm.
    "optimizer": {"enabled": True, "runs": 10_000},
    "metadata": {"bytecodeHash": "none", "appendCBOR": False},  # Comments then change no byte.
    "outputSelection": {
        f"src/{name}.sol": {
            name: [
                "abi",
                "evm.bytecode.object",
                "evm.bytecode.linkReferences",
                "evm.deployedBytecode.object",
            ]
        }
        for name in NAMES
    },
}


def compile_all() -> dict[str, str]:
    """Each artifact's file name and text."""
    paths = sorted(HERE.glob("src/*.sol"))
    sources = {f"src/{path.name}": {"content": path.read_text()} for path in paths}
    output = solcx.compile_standard(
        {"language": "Solidity", "sources": sources, "settings": SETTINGS},
        solc_binary=HERE / "solc.cjs",
    )
    if warnings := output.get("errors"):
        sys.exit("".join(warning["formattedMessage"] for warning in warnings))
    contracts = output["contracts"]
    return {f"{name}.json": artifact(name, contracts[f"src/{name}.sol"][name]) for name in NAMES}


def artifact(name: str, compiled: dict[str, Any]) -> str:
    size = len(compiled["evm"]["deployedBytecode"]["object"]) // 2
    print(f"{name:10} {size:6,} bytes")
    if size > MAX_CODE_BYTES:
        sys.exit(f"{name} has {size:,} bytes of code, and a chain takes {MAX_CODE_BYTES:,}.")
    bytecode = compiled["evm"]["bytecode"]
    links = {
        library: [place["start"] for place in places]
        for libraries in bytecode["linkReferences"].values()
        for library, places in libraries.items()
    }
    entries = ",\n".join(f"    {json.dumps(entry, sort_keys=True)}" for entry in compiled["abi"])
    return (
        f'{{\n  "version": {ARTIFACT_VERSION},\n  "abi": [\n{entries}\n  ],\n'
        f'  "links": {json.dumps(links, sort_keys=True)},\n'
        f'  "bytecode": "{bytecode["object"]}"\n}}\n'
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare, and write nothing")
    check = parser.parse_args().check
    built = compile_all()
    found = {path.name: path.read_text() for path in ARTIFACTS.glob("*.json")}
    stale = sorted(name for name in built | found if built.get(name) != found.get(name))
    if check and stale:
        sys.exit(f"Out of date: {', '.join(stale)}. Run `make -C contracts artifacts`.")
    for name in stale:
        if name in built:
            (ARTIFACTS / name).write_text(built[name])
        else:
            (ARTIFACTS / name).unlink()


if __name__ == "__main__":
    main()
