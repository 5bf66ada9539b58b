"""A model is traced on the CPU, wherever it lives."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn


@contextmanager
def copied_to_cpu(root: nn.Module) -> Iterator[None]:
    """Inside, the modules hold copies of whichever tensors are on an accelerator.

    The modules themselves stay the same, so a loss or a hook that refers to one still can.
    """
    copies: dict[int, Tensor] = {}
    with ExitStack() as stack:
        for module in root.modules():
            held = dict(module.named_parameters(recurse=False, remove_duplicate=False))
            buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
            for name, value in (vars(module) | held | buffers).items():
                if isinstance(value, Tensor) and value.device.type not in ("cpu", "meta"):
                    if id(value) not in copies:
                        copy = value.detach().to("cpu")
                        copies[id(value)] = (
                            nn.Parameter(copy, value.requires_grad) if name in held else copy
                        )
                    stack.callback(setattr, module, name, value)
                    setattr(module, name, copies[id(value)])
        yield
