"""Compile the contracts into tdml/chain/v2/artifacts, or with --check prove that they match.

The token that Python's tests deploy is compiled with them.
"""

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
TOKEN_SOURCE = "test/PlainToken.sol"
TOKEN_CODE = HERE.parent / "tests" / "chain" / "erc20.hex"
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
    }
    | {TOKEN_SOURCE: {"PlainToken": ["evm.bytecode.object"]}},
}


def compile_all() -> dict[Path, str]:
    """Each artifact's path and text."""
    names = [*sorted(f"src/{path.name}" for path in HERE.glob("src/*.sol")), TOKEN_SOURCE]
    sources = {name: {"content": (HERE / name).read_text()} for name in names}
    output = solcx.compile_standard(
        {"language": "Solidity", "sources": sources, "settings": SETTINGS},
        solc_binary=HERE / "solc.cjs",
    )
    if warnings := output.get("errors"):
        sys.exit("".join(warning["formattedMessage"] for warning in warnings))
    contracts = output["contracts"]
    built = {ARTIFACTS / f"{n}.json": artifact(n, contracts[f"src/{n}.sol"][n]) for n in NAMES}
    token = contracts[TOKEN_SOURCE]["PlainToken"]["evm"]["bytecode"]["object"]
    return built | {TOKEN_CODE: f"{token}\n"}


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
    paths = [*ARTIFACTS.glob("*.json"), TOKEN_CODE]
    found = {path: path.read_text() for path in paths if path.exists()}
    stale = sorted(path for path in built | found if built.get(path) != found.get(path))
    if check and stale:
        names = ", ".join(path.name for path in stale)
        sys.exit(f"Out of date: {names}. Run `make -C contracts artifacts`.")
    for path in stale:
        if path in built:
            path.write_text(built[path])
        else:
            path.unlink()


if __name__ == "__main__":
    main()
