"""The original ResNet for CIFAR-10, with projections where a block changes its size."""

from itertools import pairwise

from torch import Tensor, nn


def _normalised(inputs: int, outputs: int, taps: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            _normalised(inputs, outputs, 3, stride), nn.ReLU(), _normalised(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else _normalised(inputs, outputs, 1, stride)
        self.relu = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(self.branch(x) + self.shortcut(x))


def resnet20() -> nn.Sequential:
    stem = _normalised(3, 16, 3), nn.ReLU()
    blocks = [_Block(*widths) for widths in pairwise([16] * 4 + [32] * 3 + [64] * 3)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
