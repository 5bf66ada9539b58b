import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INTERNALS = "tdml/core/torch_internals.py"
# Private, though their names do not say so.
UNMARKED = {"py_kernels", "shape_env", "var_to_range", "flop_registry"}
# The standard library's, for named tuples and for leaving a forked child.
STANDARD = {"_fields", "_asdict", "_replace", "_exit"}
TAKE_A_NAME = {"getattr", "setattr", "hasattr", "delattr", "object"}  # the last is `patch.object`


def is_private(name):
    return name in UNMARKED or (name.startswith("_") and not name.endswith("__"))


def private_uses(source):
    """A tensor's or a module's type cannot be seen here, so in a file that imports torch, every
    private attribute counts that the file does not define itself."""
    nodes = list(ast.walk(ast.parse(source)))
    paths, attributes, own = [], [], set(STANDARD)
    for node in nodes:
        match node:
            case ast.Import():
                paths += [alias.name for alias in node.names]
            case ast.ImportFrom():
                paths += [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.Constant(str(text)) if re.fullmatch(r"torch(\.\w+)+", text):
                paths.append(text)
            case ast.FunctionDef():
                own.add(node.name)
            case ast.Attribute(ast.Name("self") | ast.Call(ast.Name("super"))):
                own.add(node.attr)
            case ast.Attribute():
                attributes.append(node.attr)
            case ast.Call(ast.Name(call) | ast.Attribute(_, call), [_, ast.Constant(name), *_]):
                attributes += [str(name)] if call in TAKE_A_NAME else []
    paths = [path for path in paths if path.partition(".")[0] == "torch"]
    found = {path for path in paths if any(map(is_private, path.split(".")))}
    return found | {name for name in attributes if paths and is_private(name) and name not in own}


def test_private_names_of_torch_are_used_in_one_module_only():
    files = [path for top in ("tdml", "node", "client") for path in (ROOT / top).rglob("*.py")]
    uses = {path.relative_to(ROOT).as_posix(): private_uses(path.read_text()) for path in files}
    assert uses.pop(INTERNALS)
    assert {name: found for name, found in uses.items() if found} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "from torch.utils.flop_counter import flop_registry",
        "import_module('torch.export._trace')",
        "import torch; torch._C.DispatchKey",
        "from torch import Tensor; tensor._version",
        "from torch import nn; getattr(module, '_buffers')",
        "import torch; patch.object(torch.backends.mha, '_is_fastpath_enabled', False)",
    ],
)
def test_the_scan_finds_each_kind_of_use(source):
    assert len(private_uses(source)) == 1


def test_the_slow_imports_happen_only_on_request():
    script = """if True:
        import sys
        from tdml.core import torch_internals
        def show():
            print([name in sys.modules for name in ("torch._dynamo", "torch.export._trace")])
        show()
        torch_internals.preload_optimizer_imports()
        show()
        torch_internals.preload_export_imports()
        show()
    """
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert printed.splitlines() == ["[False, False]", "[True, False]", "[True, True]"]
