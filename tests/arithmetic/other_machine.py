"""Runs PyTorch as another machine might, and refuses every kernel whose rounding is its own.

Whatever IEEE 754 leaves open comes out otherwise here: the sign of a NaN, the sign of a zero that
wins a tie, casts out of range, the last bit of a float64 root, and memory that nothing wrote.
Code that gives the same bits with and without it depends on none of these.
"""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MOVES = """
    _local_scalar_dense _reshape_alias _unsafe_view alias as_strided as_strided_scatter cat clone
    constant_pad_nd copy detach diag_embed diagonal diagonal_backward embedding expand eye fill flip
    full full_like gather index index_copy index_fill index_select lift_fresh lift_fresh_copy
    masked_fill masked_scatter masked_select narrow new_full new_ones new_zeros nonzero ones
    ones_like permute repeat roll rot90 scalar_tensor select select_backward select_scatter slice
    slice_backward slice_scatter split split_with_sizes squeeze stack t transpose tril triu unbind
    unfold unsafe_split unsqueeze view where zero zeros zeros_like im2col pixel_shuffle
    pixel_unshuffle channel_shuffle reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d threshold threshold_backward set
    _indices _values indices values _sparse_coo_tensor_with_dims_and_tensors _coalesced _to_sparse
    _to_dense
"""
DECISIONS = """
    all any argmax argmin bucketize count_nonzero eq equal ge gt isinf isnan isneginf isposinf le
    logical_and logical_not logical_or logical_xor lt ne searchsorted nan_to_num sign
    isin is_coalesced max_pool2d_with_indices max_pool3d_with_indices
"""
ROUNDED_ONCE = "abs ceil floor leaky_relu leaky_relu_backward mul neg reciprocal round trunc"
TIES = "amax amin clamp clamp_max clamp_min max maximum min minimum relu"
COMPARISONS = "eq ge gt le lt ne"
NARROW = (torch.uint8, torch.int8, torch.int16, torch.int32)
UNWRITTEN = "empty empty_like empty_strided new_empty new_empty_strided"
PRODUCTS = "mm bmm convolution"
SCATTERS = "index_add scatter_add index_put _index_put_impl scatter"


class NotExactError(AssertionError):
    pass


class OtherMachine(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which saves importing it

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = overload.overloadpacket.__name__.removesuffix("_")
        if overload.namespace != "aten":
            return overload(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in overload.tags:
            raise NotExactError(f"{overload} draws from the device's own generator.")
        given = dict(zip((a.name for a in overload._schema.arguments), args, strict=False)) | kwargs
        _refuse_what_is_open(name, given)
        exact = _is_exact(name, overload, given)
        result = overload(*args, **kwargs)
        if not exact and _floats((args, result)):
            raise NotExactError(f"{overload} may round otherwise on another machine.")
        with torch.no_grad():
            _vary(name, given, result)
        return result


def _refuse_what_is_open(name, given):
    """Calls on whole numbers and booleans that releases or devices take differently."""
    x, other = given.get("self"), given.get("other")
    if name == "abs" and x.dtype == torch.bool:
        raise NotExactError("Only a card takes the size of a boolean.")
    huge = isinstance(value := given.get("value"), float) and abs(value) >= 2**63
    if huge and name in ("masked_fill", "constant_pad_nd") and x.dtype == torch.int64:
        raise NotExactError(f"{value} may saturate, wrap around or be refused.")
    if name in COMPARISONS.split() and isinstance(other, int) and x.dtype in NARROW:
        limits = torch.iinfo(x.dtype)
        if not limits.min <= other <= limits.max:
            raise NotExactError(f"{other} may or may not wrap around in {x.dtype}.")


def _floats(tree):
    found = (each for each in tree_leaves(tree) if isinstance(each, torch.Tensor))
    return [each for each in found if each.is_floating_point()]


def _is_exact(name, overload, given):
    if name in f"{MOVES} {DECISIONS} {ROUNDED_ONCE} {TIES} {UNWRITTEN} _to_copy".split():
        return not given.get("decimals")
    if name in ("add", "sub", "rsub"):
        return given.get("alpha", 1) in (1, -1) or _exact_sums(name, overload, given)
    if name == "div":
        return isinstance(given["other"], torch.Tensor) and not given.get("rounding_mode")
    if name in ("sqrt", "fmod"):
        return given["self"].dtype == torch.float64
    if name == "unfold_backward":
        return given["step"] >= given["size"]
    if name == "sort":
        return given.get("stable")
    if name in SCATTERS.split() and "add" not in name and not given.get("accumulate"):
        return "reduce" not in given
    if name in f"{PRODUCTS} {SCATTERS} sum cumsum col2im".split():
        return _exact_sums(name, overload, given)
    return False


def _exact_sums(name, overload, given):
    """Whether all terms lie on a grid on which even the sum of their sizes is exact."""
    if not (floats := _floats(given)):
        return True
    if any(each.dtype != torch.float64 for each in floats):
        return False
    sizes = {
        key: value.nan_to_num(0, 0, 0).abs() if _floats(value) else value
        for key, value in given.items()
    }
    steps = [_step(each) for each in _floats(sizes)]
    step = math.prod(steps) if name in PRODUCTS.split() else min(steps)
    first = [sizes.pop("self")] if "self" in sizes else []
    largest = overload(*first, **sizes)
    return not largest.numel() or float(largest.abs().max()) <= 2**53 * step


def _step(values):
    """The largest power of two that divides them all."""
    mantissa, exponent = torch.frexp(values[values != 0])
    whole = (mantissa * 2**53).long()
    lowest = torch.ldexp((whole & -whole).double(), exponent - 53)
    return float(lowest.min()) if len(lowest) else math.inf


def _vary(name, given, result):
    if name in UNWRITTEN.split():
        result.fill_(77)
    elif name in ("_to_copy", "copy") and not result.is_floating_point():
        source = given.get("src", given["self"])
        if _floats(source) and result.dtype != torch.bool:
            limits = torch.iinfo(result.dtype)
            fits = (source.double() > limits.min - 1.0) & (source.double() < limits.max + 1.0)
            result.masked_fill_(~(fits | (source == float(limits.min))), 77)
    elif name not in MOVES.split():
        for each in (each for each in _floats(result) if not each.is_sparse):
            varied = torch.where(each.isnan(), -each, each)
            if name == "sqrt":
                varied = varied * (1 + 2**-52)
            elif (name in TIES.split() and _has_both_zeros(given)) or name in PRODUCTS.split():
                varied = torch.where(each == 0, -varied, varied)
            each.data.copy_(varied)


def _has_both_zeros(given):
    """Whether -0 is among the operands, where it may meet +0."""
    return any(((each == 0) & each.signbit()).any() for each in _floats(given))
