"""Every module of `torch.nn`, each between two linear layers or as the loss after them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.model_sweep.check import Workload

WIDTH = 4
Use = Callable[[Any, Tensor], Any]


class Between(nn.Module):
    def __init__(self, inner: nn.Module, shape: tuple[int, ...], use: Use) -> None:
        super().__init__()
        self.first, self.inner = nn.Linear(WIDTH, math.prod(shape)), inner
        self.shape, self.use, self.last = shape, use, nn.LazyLinear(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x)
        result = self.use(self.inner, hidden.view(-1, *self.shape))
        result = result[0] if isinstance(result, tuple) else result
        return self.last(torch.cat([hidden, result.reshape(len(x), -1)], 1))


def batches(target: Callable[[int], Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(torch.randn(rows, WIDTH), target(rows)) for rows in (4, 4, 3)]


def floats(rows: int) -> Tensor:
    return torch.rand(rows, WIDTH)


def labels(rows: int) -> Tensor:
    return torch.randint(WIDTH, (rows,))


def signs(rows: int) -> Tensor:
    return torch.randint(2, (rows,)) * 2.0 - 1


def between(inner: nn.Module, shape: tuple[int, ...], use: Use = lambda m, x: m(x)) -> Workload:
    model = Between(inner, shape, use)
    model(torch.randn(2, WIDTH))  # which gives lazy layers their shapes
    return Workload(model, batches(floats), nn.MSELoss())


def layer(name: str) -> Workload:
    dimensions = int(name[-2]) if name[-2:] in ("1d", "2d", "3d") else 2
    family = name.removesuffix(f"{dimensions}d")
    arguments = ARGUMENTS.get(name, ARGUMENTS.get(family, tuple))()
    inner = getattr(nn, name)(*arguments, **KEYWORDS.get(family, {}))
    shape = SHAPES.get(family, (WIDTH,) * (dimensions + 1))
    return between(inner, shape, USES.get(family, lambda m, x: m(x)))


def as_loss(name: str) -> Workload:
    target, use = LOSSES[name]
    module, model = getattr(nn, name)(), between(nn.Tanh(), (WIDTH,)).model
    return Workload(model, batches(target), lambda output, y: use(module, output, y))


def unpool(module: nn.Module, x: Tensor) -> Tensor:
    return module(*getattr(nn.functional, f"max_pool{x.ndim - 2}d")(x, 2, return_indices=True))


def ctc(module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    steps = torch.stack([x, x.tanh(), -x, x.exp()]).log_softmax(-1)
    return module(steps, y, torch.full_like(y[:, 0], 4), (y > 0).sum(1))


def classes_of(x: Tensor) -> Tensor:
    return x.argmax(-1)


def encoder_layer() -> nn.Module:
    return nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, batch_first=True)


def decoder_layer() -> nn.Module:
    return nn.TransformerDecoderLayer(WIDTH, 2, 8, 0.0, batch_first=True)


def each(names: str, value: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


RECURRENT, DECODERS = "RNN GRU LSTM", "TransformerDecoderLayer TransformerDecoder Transformer"
ARGUMENTS: dict[str, Callable[[], tuple[Any, ...]]] = {
    **each("AdaptiveAvgPool AdaptiveMaxPool AvgPool MaxPool MaxUnpool Unfold", lambda: (2,)),
    **each("ChannelShuffle PixelShuffle PixelUnshuffle FractionalMaxPool", lambda: (2,)),
    **each("LocalResponseNorm CrossMapLRN LazyLinear", lambda: (3,)),
    **each("BatchNorm InstanceNorm SyncBatchNorm LayerNorm RMSNorm", lambda: (WIDTH,)),
    **each("CircularPad ReflectionPad ReplicationPad ZeroPad Softmax Softmin", lambda: (1,)),
    **each("LogSoftmax", lambda: (1,)),
    **each("Conv ConvTranspose Bilinear", lambda: (WIDTH, WIDTH, 3)),
    **each("LazyConv LazyConvTranspose LPPool", lambda: (2, 2)),
    **each(f"Linear Embedding EmbeddingBag {RECURRENT} RNNCell GRUCell LSTMCell", lambda: (4, 3)),
    **each("Upsample UpsamplingNearest UpsamplingBilinear", lambda: (7,)),
    **each("TransformerEncoderLayer TransformerDecoderLayer", lambda: (WIDTH, 2, 8, 0.0)),
    **each("ConstantPad Threshold", lambda: (1, 0.5)),
    "AdaptiveLogSoftmaxWithLoss": lambda: (WIDTH, WIDTH, [1, 2], 2.0),
    "Fold": lambda: (3, 2),
    "GroupNorm": lambda: (2, WIDTH),
    "LinearCrossEntropyLoss": lambda: (WIDTH, WIDTH),
    "ModuleDict": lambda: ({"only": nn.Linear(WIDTH, 2)},),
    "ModuleList": lambda: ([nn.Linear(WIDTH, 2)],),
    "MultiheadAttention": lambda: (WIDTH, 2),
    "ParameterDict": lambda: ({"only": nn.Parameter(torch.randn(WIDTH))},),
    "ParameterList": lambda: ([nn.Parameter(torch.randn(WIDTH))],),
    **each("Sequential DataParallel", lambda: (nn.Linear(WIDTH, 2),)),
    "Softmax2d": tuple,
    "Transformer": lambda: (WIDTH, 2, 1, 1, 8, 0.0),
    "TransformerDecoder": lambda: (decoder_layer(), 1),
    "TransformerEncoder": lambda: (encoder_layer(), 1),
    "Unflatten": lambda: (1, (2, 2)),
}
BATCH_FIRST = "MultiheadAttention Transformer TransformerEncoderLayer TransformerDecoderLayer"
KEYWORDS = each(f"{RECURRENT} {BATCH_FIRST}", {"batch_first": True})
KEYWORDS["FractionalMaxPool"] = {"output_size": 2}
SHAPES = {
    **each(f"{RECURRENT} {BATCH_FIRST} TransformerEncoder TransformerDecoder", (3, WIDTH)),
    **each("EmbeddingBag Fold", (4, WIDTH)),
    **each("RNNCell GRUCell LSTMCell AdaptiveLogSoftmaxWithLoss LinearCrossEntropyLoss", (WIDTH,)),
}
USES: dict[str, Use] = {
    **each(f"Bilinear CosineSimilarity PairwiseDistance {DECODERS}", lambda m, x: m(x, x.tanh())),
    **each("Embedding EmbeddingBag", lambda m, x: m(classes_of(x))),
    "AdaptiveLogSoftmaxWithLoss": lambda m, x: m(x, classes_of(x)),
    "LinearCrossEntropyLoss": lambda m, x: x * m(x, classes_of(x)),
    "LPPool": lambda m, x: m(x.exp()),
    "MaxUnpool": unpool,
    "ModuleDict": lambda m, x: m["only"](x),
    "ModuleList": lambda m, x: m[0](x),
    "MultiheadAttention": lambda m, x: m(x, x, x),
    "ParameterDict": lambda m, x: m["only"] * x,
    "ParameterList": lambda m, x: m[0] * x,
}
PLAIN = "BCEWithLogitsLoss HuberLoss L1Loss MSELoss MultiLabelSoftMarginLoss PoissonNLLLoss"
LOSSES: dict[str, tuple[Callable[[int], Tensor], Callable[..., Tensor]]] = {
    **each(f"{PLAIN} SmoothL1Loss SoftMarginLoss KLDivLoss", (floats, lambda m, x, y: m(x, y))),
    **each("CrossEntropyLoss NLLLoss MultiMarginLoss", (labels, lambda m, x, y: m(x, y))),
    **each(
        "TripletMarginLoss TripletMarginWithDistanceLoss", (floats, lambda m, x, y: m(x, y, -y))
    ),
    "BCELoss": (floats, lambda m, x, y: m(x.sigmoid(), y)),
    "CosineEmbeddingLoss": (signs, lambda m, x, y: m(x, x.exp(), y)),
    "CTCLoss": (lambda rows: torch.randint(WIDTH, (rows, 2)).sort(descending=True)[0], ctc),
    "GaussianNLLLoss": (floats, lambda m, x, y: m(x, y, x.exp())),
    "HingeEmbeddingLoss": (signs, lambda m, x, y: m(x[:, 0], y)),
    "MarginRankingLoss": (signs, lambda m, x, y: m(x[:, 0], x[:, 1], y)),
    "MultiLabelMarginLoss": (
        lambda rows: torch.randint(-1, WIDTH, (rows, WIDTH)),
        lambda m, x, y: m(x, y),
    ),
    "NLLLoss2d": (labels, lambda m, x, y: m(x[..., None, None], y[:, None, None])),
}
BASES = {"Module", "Container", "RNNBase", "RNNCellBase"}
MODULES: dict[str, Callable[[], Workload]] = {
    name: partial(as_loss if name in LOSSES else layer, name)
    for name, kind in sorted(vars(nn).items())
    if isinstance(kind, type) and issubclass(kind, nn.Module) and name not in BASES
}
