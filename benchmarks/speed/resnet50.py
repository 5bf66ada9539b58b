"""ResNet-50 and CIFAR-10, for the paper's comparison at its full size."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from tdml.core import TdmlError

_RECORD_BYTES = 1 + 3 * 32 * 32


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(_convolution(inputs, width, 1), nn.ReLU()),
            *(_convolution(width, width, 3, stride), nn.ReLU()),
            _convolution(width, 4 * width, 1),
        )
        alike = inputs == 4 * width
        self.shortcut = nn.Identity() if alike else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def resnet50() -> nn.Sequential:
    """With the 3 x 3 stem that is usual for 32 x 32 images."""
    layers: list[nn.Module] = [_convolution(3, 64, 3), nn.ReLU()]
    inputs = 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            layers.append(_Bottleneck(inputs, width, 1 if block else stride))
            inputs = 4 * width
    # A fixed window, since the adaptive pool's gradient is not deterministic on a GPU.
    return nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(inputs, 10))


def load_cifar10(folder: Path, pattern: str) -> tuple[Tensor, Tensor]:
    """Images from -1 to 1, and labels, from the data set's binary version."""
    paths = sorted(folder.glob(pattern))
    if not paths or any(path.stat().st_size % _RECORD_BYTES for path in paths):
        raise TdmlError(
            f"{folder} has no whole {pattern}. Give the folder that cifar-10-binary.tar.gz holds."
        )
    data = np.concatenate([np.fromfile(path, np.uint8) for path in paths])
    records = torch.from_numpy(data).view(-1, _RECORD_BYTES)
    return records[:, 1:].reshape(-1, 3, 32, 32) / 127.5 - 1, records[:, 0].long()
