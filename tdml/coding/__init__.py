"""Approximate gradient coding: estimate a sum of gradients from short messages, some missing."""

from tdml.coding.assignments import (
    FAMILIES,
    bibd,
    biregular,
    circulant,
    coset,
    design,
    paley,
    repetition,
)
from tdml.coding.bounds import biregular_bound, code_bound, diagonal_bound, worst_case_lower_bound
from tdml.coding.code import Code
from tdml.coding.encoders import SCHEMES, build

__all__ = [
    "FAMILIES",
    "SCHEMES",
    "Code",
    "bibd",
    "biregular",
    "biregular_bound",
    "build",
    "circulant",
    "code_bound",
    "coset",
    "design",
    "diagonal_bound",
    "paley",
    "repetition",
    "worst_case_lower_bound",
]
