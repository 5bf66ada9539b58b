"""Check that this machine gives the golden digests of portable arithmetic.

    python -m tests.arithmetic.goldens [PREFIX ...]

A prefix such as `kernel`, `operator/conv2d` or `job/family-gpt2` chooses among the checks.
"""

import argparse
import json
import platform
import sys
import traceback

import torch

from tests.arithmetic.goldens import digests


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "prefixes", nargs="*", default=list(digests.CHECKS), help="such as job/family"
    )
    parser.add_argument("--print", action="store_true", help="print the digests as JSON instead")
    parser.add_argument("--native", action="store_true", help="compute with PyTorch's own kernels")
    options = parser.parse_args()
    torch.set_num_threads(1)

    checks = {}
    for prefix in options.prefixes:
        of_kind = digests.CHECKS.get(prefix.partition("/")[0], lambda _: {})(options.native)
        if not (chosen := {name: run for name, run in of_kind.items() if name.startswith(prefix)}):
            parser.error(f"no check has a name that starts with {prefix!r}")
        checks |= chosen
    if options.print:
        print(json.dumps({name: run() for name, run in checks.items()}, indent=1))
        return 0

    machine = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    print(f"torch {torch.__version__} on {machine}, Python {platform.python_version()}", flush=True)
    failed = sum(not passes(name, run) for name, run in checks.items())
    print(f"{len(checks) - failed} passed, {failed} failed")
    return bool(failed)


def passes(name, run):
    try:
        fields = digests.differences(name, run())
    except Exception:  # one broken check must not hide the others
        print(f"{name} raises:\n{traceback.format_exc()}", flush=True)
        return False
    if fields:
        print(f"{name} differs in: {', '.join(fields)}", flush=True)
    return not fields


if __name__ == "__main__":
    sys.exit(main())
