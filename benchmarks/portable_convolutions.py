"""How far portable convolutions' gradients are from float64's, beside other ways of rounding.

python -m benchmarks.portable_convolutions
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed.resnet import resnet20
from tdml.arithmetic import arithmetic_named

Convolution = Callable[..., Tensor]


def with_rounded_operands(dropped_bits: int, x: Tensor, weight: Tensor, *settings) -> Tensor:
    """The result's gradient is rounded too, since it is an operand of the backward pass."""

    def rounded(tensor: Tensor) -> Tensor:
        bits = tensor.detach().view(torch.int32) + (1 << dropped_bits - 1)
        return (bits >> dropped_bits << dropped_bits).view(torch.float32)

    result = F.conv2d(*(each + (rounded(each) - each.detach()) for each in (x, weight)), *settings)
    result.register_hook(rounded)
    return result


CONVOLUTIONS: dict[str, Convolution] = {
    "float32": F.conv2d,
    "20 bits": arithmetic_named("portable").operator("conv2d.default", F.conv2d),
    "14 bits": arithmetic_named("portable-fast").operator("conv2d.default", F.conv2d),
    "TF32": partial(with_rounded_operands, 13),
    "bfloat16": partial(with_rounded_operands, 16),
}


def error(found: Tensor, exact: Tensor) -> float:
    return float((found - exact).norm() / exact.norm())


def weight_gradient(convolution: Convolution, image: Tensor, gradient: Tensor) -> Tensor:
    weight = image.new_zeros((2, 2, 3, 3), requires_grad=True)
    return torch.autograd.grad(convolution(image, weight, None, 1, 1), weight, gradient)[0]


def long_sums() -> None:
    torch.manual_seed(0)
    image, gaussian, size = torch.randn(3, 256, 2, 112, 112)
    for kind, gradient in (("Gaussian", gaussian), ("Heavy-tailed", gaussian * size.exp())):
        print(f"{kind}: the largest is {gradient.abs().max() / gradient.std():.0f} deviations")
        exact = weight_gradient(F.conv2d, image.relu().double(), gradient.double())
        for name, convolution in CONVOLUTIONS.items():
            found = weight_gradient(convolution, image.relu(), gradient)
            print(f"  {name:10}{error(found, exact):9.1e}")


def network_gradient(
    model: nn.Module, batch: tuple[Tensor, Tensor], convolution: Convolution, forced: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Also which inputs of each ReLU were positive. `forced` overrides that, if it is given."""
    model, signs = copy.deepcopy(model).to(batch[0].dtype), []

    def relu(x: Tensor) -> Tensor:
        signs.append(x > 0)
        return x * (forced or signs)[len(signs) - 1]

    def convolve(layer: nn.Conv2d, x: Tensor) -> Tensor:
        return convolution(x, layer.weight, layer.bias, layer.stride, layer.padding)

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ReLU):
            layer.forward = relu if isinstance(layer, nn.ReLU) else partial(convolve, layer)
    F.cross_entropy(model(batch[0]), batch[1]).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()]), signs


def flipped_relus(seed: int) -> None:
    torch.manual_seed(seed)
    model, images, labels = resnet20(), torch.randn(4, 3, 32, 32), torch.randint(10, (4,))
    exact, signs = network_gradient(model, (images.double(), labels), F.conv2d, [])
    print(f"ResNet-20, seed {seed}: flips of {sum(map(torch.numel, signs))}, error, with none")
    for name, convolution in CONVOLUTIONS.items():
        found, own = network_gradient(model, (images, labels), convolution, [])
        held, _ = network_gradient(model, (images, labels), convolution, signs)
        flips = sum(int((ours != theirs).sum()) for ours, theirs in zip(own, signs, strict=True))
        print(f"  {name:10}{flips:6}{error(found, exact):9.1e}{error(held, exact):9.1e}")


if __name__ == "__main__":
    long_sums()
    for number in range(3):
        flipped_relus(number)
