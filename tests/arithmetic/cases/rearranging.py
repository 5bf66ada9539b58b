"""Operators that move values. Any value must come through, so all are given awkward ones."""

from tdml.arithmetic.portable.examples import noise
from tests.arithmetic.cases import Case
from tests.arithmetic.checks import awkward

X, Y, MATRIX = awkward(4, 1, 6), awkward(4, 1, 6, seed=1), awkward(5, 3)
ALONE = """
    alias.default atleast_1d.default atleast_2d.default atleast_3d.default clone.default
    contiguous.default detach.default flatten.using_ints fliplr.default flipud.default
    lift_fresh_copy.default mH.default mT.default numpy_T.default ravel.default rot90.default
    squeeze.default t.default t_.default tril.default triu_.default unbind.int adjoint.default
    matrix_H.default diag.default diag_embed.default diagonal.default
"""
TOGETHER = """
    cat.default column_stack.default concat.default concatenate.default hstack.default
    stack.default vstack.default atleast_3d.Sequence
"""
CASES = [
    *(Case(name, MATRIX) for name in ALONE.split()),
    *(Case(name, [X, Y]) for name in TOGETHER.split()),
    Case("getitem", [X, Y], 1),
    Case("chunk.default", X, 4, 2),
    Case("unsafe_chunk.default", X, 2),
    Case("diag.default", MATRIX[0], -1),
    Case("diagonal.default", X, 1, 0, 2),
    Case("fill_diagonal_.default", MATRIX, 0.5, True),
    Case("flip.default", X, [0, 2]),
    Case("moveaxis.int", X, 0, 2),
    Case("movedim.intlist", X, [0, 1], [2, 0]),
    Case("narrow.default", X, 2, 1, 3),
    Case("permute.default", X, [2, 0, 1]),
    Case("reshape.default", X, [3, -1]),
    Case("reshape_as.default", X, noise(24)),
    Case("view.default", X, [8, 3]),
    Case("view_as.default", X, noise(2, 12)),
    Case("roll.default", X, [1, -2], [0, 2]),
    Case("select.int", X, 2, -1),
    Case("slice.Tensor", X, 2, 1, None, 2),
    Case("slice.Tensor", X, 2, 1, None, 2**62, bits_only=True),
    Case("split.Tensor", X, 3),
    Case("split_with_sizes.default", X, [1, 0, 5], 2),
    Case("tensor_split.sections", X, 3),
    Case("squeeze.dim", X, 1),
    Case("swapaxes.default", X, 0, 2),
    Case("swapdims.default", X, 0, 1),
    Case("transpose.int", X, 0, 2),
    Case("tril_.default", MATRIX, -1),
    Case("triu.default", X, 2),
    Case("tril.default", MATRIX, 2**63 - 1, bits_only=True),
    Case("triu.default", MATRIX, 2**63 - 1, bits_only=True),
    Case("unflatten.int", X, 2, [2, 3]),
    Case("unsqueeze.default", X, -1),
    Case("select_scatter.default", X, Y[0], 0, 2),
    Case("slice_scatter.default", X, Y[..., :3], 2, 1, None, 2),
    Case("expand_as.default", noise(4, 1, 6), noise(2, 4, 5, 6)),
    Case("broadcast_tensors.default", [noise(4, 1), noise(3), noise()]),
    Case("meshgrid.default", [noise(3), noise(), noise(4, seed=1)]),
    Case("meshgrid.indexing", [noise(3), noise(2), noise(4, seed=1)], indexing="xy"),
    Case("repeat.default", noise(4, 3), [2, 1, 5]),
    Case("repeat.default", noise(4, 3), [0, 1]),
    Case("repeat.default", X, [3, 2, 1], bits_only=True),
    Case("tile.default", noise(4, 3), [3]),
    Case("repeat_interleave.self_int", noise(4, 3), 3, 0),
    Case("repeat_interleave.self_int", noise(4, 3), 2),
]
