"""Calls of portable operators. Each module here lists some, as `CASES`.

Their inputs are the same on every machine, so their results must be too.
"""

import importlib
import pkgutil


class Case:
    """`Case("add.Tensor", a, b, alpha=2)` is a call of that operator.

    `tolerance` is a share of the largest value in each result or gradient. With `bits_only`, the
    results are not compared with PyTorch's: they are random, or are ours to define.
    """

    def __init__(
        self, name, /, *args, tolerance=2e-5, bits_only=False, arithmetic="portable", **kwargs
    ):
        self.name, self.args, self.kwargs = name, args, kwargs
        self.tolerance, self.bits_only, self.arithmetic = tolerance, bits_only, arithmetic


def all_cases():
    """By names such as `basic-add.Tensor-3`, which a case of another operator never changes."""
    found = {}
    for module in pkgutil.iter_modules(__path__):
        counts = {}
        for case in importlib.import_module(f"{__name__}.{module.name}").CASES:
            counts[case.name] = number = counts.get(case.name, -1) + 1
            found[f"{module.name}-{case.name}-{number}"] = case
    return found
