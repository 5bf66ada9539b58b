import torch

from tdml.arithmetic.portable.examples import edge_values, noise
from tests.arithmetic.cases import Case

X, EDGES, CPU = noise(3, 5, scale=100), edge_values(), torch.device("cpu")
WHOLE = (X * 1e15).long()

CASES = [
    Case("to.dtype", X, torch.float64),
    Case("to.dtype", X, torch.int32),
    Case("to.dtype", WHOLE, torch.float32, bits_only=True),
    Case("to.dtype", WHOLE, torch.int8),
    Case("to.dtype", EDGES, torch.bool),
    Case("to.dtype", EDGES.double() * 1.1, torch.float32, bits_only=True),
    *(Case("to.dtype", EDGES, each, bits_only=True) for each in (torch.uint8, torch.int64)),
    Case("to.dtype", noise(2, 3, 4, 5), torch.float64, memory_format=torch.channels_last),
    Case("to.device", X, CPU, torch.int64),
    Case("to.dtype_layout", X, dtype=torch.float64, device=CPU, copy=True),
    Case("to.other", X, WHOLE),
    Case("type_as.default", X, WHOLE),
    Case("_to_copy.default", X, device=CPU),
    Case("copy_.default", X, noise(5)),
    Case("copy.default", X, noise(3, 1), bits_only=True),
    Case("copy_.default", EDGES.nan_to_num(0, 0, 0).clamp(-9, 9).long(), EDGES, bits_only=True),
    Case("fill.Scalar", X, 0.3),
    Case("fill_.Scalar", WHOLE, 2.7),
    Case("fill_.Tensor", X, noise()),
    Case("fill.Tensor", X, noise()),
    Case("zero.default", X),
    Case("zero_.default", X),
    Case("full.default", [2, 3], 7),
    Case("full.default", [], 0.1),
    Case("full.default", [2], 1e39, bits_only=True),
    Case("full_like.default", WHOLE, -2.5),
    Case("new_full.default", X, [2], True),
    Case("scalar_tensor.default", 3),
    Case("eye.default", 3),
    Case("eye.m", 2, 3, dtype=torch.bool),
    Case("arange.default", 5),
    Case("arange.default", 5, dtype=torch.float32),
    Case("arange.default", 0),
    Case("arange.start", 0.5, 7),
    Case("arange.start_step", 9, -4, -3),
    Case("arange.start_step", 0, 1, 0.01),
    Case("linspace.default", -1, 3.3, 37),
    Case("linspace.default", 2, 3, 1),
    Case("linspace.default", 2, 3, 0),
    Case("linspace.default", 0, 49, 50, dtype=torch.int64),
    Case("linspace.Tensor_Scalar", torch.tensor(2), 3.0, 5),
    Case("logspace.default", -2, 3, 11),
    Case("hann_window.default", 12),
    Case("hann_window.periodic", 9, False),
]
for name in ("empty", "zeros", "ones"):
    CASES += [
        Case(f"{name}.{'memory_format' if name == 'empty' else 'default'}", [2, 3], device=CPU),
        Case(f"{name}_like.default", X, dtype=torch.int32),
        Case(f"new_{name}.default", WHOLE, [0, 2]),
    ]
