"""What every portable operator is held to, forwards and backwards."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tdml.arithmetic import arithmetic_named
from tdml.arithmetic.portable.dtypes import with_plain_nans
from tdml.arithmetic.portable.examples import edge_values, noise
from tdml.arithmetic.portable.kernel import only_backends
from tdml.graph.operators import operator
from tests.arithmetic.other_machine import OtherMachine


def portable(name, arithmetic="portable"):
    """What runs an operator such as "add.Tensor" in a portable job."""
    return arithmetic_named(arithmetic).operator(name, operator(name).call)


def check_operator(name, *args, arithmetic="portable", tolerance=2e-5, **kwargs):
    """Hold an operator such as "add.Tensor" to PyTorch's in float64, and to `check_bits`.

    `tolerance` is a share of the largest value in each result or gradient.
    """
    found = check_bits(name, *args, arithmetic=arithmetic, **kwargs)
    wide = tree_map_only(torch.Tensor, _widened, (args, kwargs))
    expected = results(operator(name).call, *wide)
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        finite = theirs.double().nan_to_num(0, 0, 0).abs()
        margin = tolerance * float(finite.max()) if finite.numel() else 0.0
        torch.testing.assert_close(
            _widened(ours), _widened(theirs), rtol=0, atol=margin, equal_nan=True
        )


def check_bits(name, *args, arithmetic="portable", **kwargs):
    """The same bits from every backend, on another machine, and in another memory layout."""
    chosen, call = arithmetic_named(arithmetic), portable(name, arithmetic)

    def run(args=args, kwargs=kwargs):
        with chosen.seeded(0, torch.device("cpu")):
            return results(call, args, kwargs)

    with only_backends(()):
        found = run()
        with OtherMachine():
            assert_same_bits(run(), found)
    assert_same_bits(run(), found)
    assert_same_bits(run(*tree_map_only(torch.Tensor, _reversed_layout, (args, kwargs))), found)
    return found


def results(call, args, kwargs):
    """The outputs, then the gradient of each float argument that is not `frozen`."""
    leaves = []

    def fresh(tensor):
        copy = tensor.detach().clone()
        if not copy.is_floating_point() or getattr(tensor, "frozen", False):
            return copy
        leaves.append(copy.requires_grad_())
        return copy.clone()  # which an operator may change in place

    args, kwargs = tree_map_only(torch.Tensor, fresh, (args, kwargs))
    outputs = tree_leaves(call(*args, **kwargs))
    live = [each for each in outputs if each.requires_grad]
    seeds = [noise(*each.shape, seed=9).to(each.device, each.dtype) for each in live]
    gradients = torch.autograd.grad(live, leaves, seeds, materialize_grads=True) if live else ()
    return [each.detach() for each in (*outputs, *gradients)]


def frozen(tensor):
    """An argument that takes no gradient, such as a running mean."""
    tensor.frozen = True
    return tensor


def awkward(*shape, seed=0):
    """Noise, with a third of it zeros of either sign, denormals, huge values, infinities or NaN."""
    edges = edge_values()
    picks = ((noise(*shape, seed=seed + 101).double() + 1) * (1.5 * len(edges))).long()
    return torch.where(picks < len(edges), edges[picks % len(edges)], noise(*shape, seed=seed))


def assert_same_bits(found, expected):
    assert len(found) == len(expected)
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        different = _bits(ours) != _bits(theirs)
        assert not different.any(), f"{number}: {ours[different][:5]} for {theirs[different][:5]}"


def _bits(tensor):
    kinds = {torch.float32: torch.int32, torch.float64: torch.int64}
    return with_plain_nans(tensor).view(kinds.get(tensor.dtype, tensor.dtype))


def _widened(tensor):
    return _marked_like(tensor, tensor.double() if tensor.is_floating_point() else tensor)


def _reversed_layout(tensor):
    order = list(reversed(range(tensor.ndim)))
    return _marked_like(tensor, tensor.permute(order).contiguous().permute(order))


def _marked_like(model, tensor):
    return frozen(tensor) if getattr(model, "frozen", False) else tensor
