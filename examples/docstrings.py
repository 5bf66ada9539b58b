"""Write a CSV of real text for the examples that need some.

    python examples/docstrings.py docstrings.csv

Each row is a function in Python's standard library (PSF licence): `prompt` is its signature, `text`
is the first sentence of its docstring, and `label` is the package that it comes from.
"""

import ast
import csv
import random
import sys
import sysconfig
from pathlib import Path

PACKAGES = ["asyncio", "email", "importlib", "logging", "unittest"]


def rows() -> list[tuple[str, str, str]]:
    found = {}
    for package in PACKAGES:
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                    sentence = " ".join(text.split("\n\n")[0].split()).split(". ")[0]
                    names = ", ".join(each.arg for each in node.args.args if each.arg != "self")
                    found[sentence] = f"{package}.{node.name}({names}):", sentence, package
    return random.Random(0).sample(list(found.values()), len(found))


if __name__ == "__main__":
    with Path(sys.argv[1]).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("prompt", "text", "label"), *rows()])
