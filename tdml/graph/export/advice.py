"""Adds to a refusal whether its layer is a library's, and which of its settings helps."""

import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import getmodule

from torch import nn
from torch.nn.utils import rnn

from tdml.core import JobError

_REFUSED_LAYER = re.compile(r"Cannot export layer '([^']*)'")


@contextmanager
def advising(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        named = _REFUSED_LAYER.match(str(error))
        layers = {name or "model": module for name, module in model.named_modules()}
        if named and _meets_packed_sequence(error):
            raise JobError(
                f"Cannot export layer {named[1]!r}: it packs its sequences, and a graph cannot "
                "hold a PackedSequence. Give a one-way layer the padded batch, and take each row's "
                "last output as `outputs[torch.arange(len(lengths)), lengths - 1]`."
            ) from error.__cause__
        # These name the whole model, wherever the cause lies, and it may lie in the data.
        general = "does not hold for" in str(error)
        if not named or general or not (library := _library(layers.get(named[1]))):
            raise
        owner = f"That layer is {type(layers[named[1]]).__name__}, from the {library} library."
        setting = _setting(model, str(error))
        way_out = setting or "No setting of it is known to help: replace or subclass the layer."
        # Advice on how to write the layer would mislead, if a setting is all that it takes.
        cause = str(error).partition(". ")[0].rstrip(".") + "." if setting else error
        raise JobError(f"{cause} {owner} {way_out}") from error.__cause__


def _meets_packed_sequence(error: JobError) -> bool:
    frames = traceback.walk_tb(error.__cause__.__traceback__ if error.__cause__ else None)
    return any(
        frame.f_code is rnn.pack_padded_sequence.__code__
        or any(isinstance(each, rnn.PackedSequence) for each in frame.f_locals.values())
        for frame, _ in frames
    )


def _library(layer: nn.Module | None) -> str | None:
    """The installed package that its `forward` is from. PyTorch's own layers are left unsaid."""
    module = getmodule(type(layer).forward) if layer is not None else None
    installed = (getattr(module, "__file__", None) or "").startswith(sysconfig.get_path("purelib"))
    package = module.__name__.partition(".")[0] if module and installed else None
    return None if package == "torch" else package


def _setting(model: nn.Module, refusal: str) -> str | None:
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    if "draws random numbers" in refusal and any(
        getattr(config, "apply_spec_augment", False) for config in configs
    ):
        return (
            "It is SpecAugment: set model.config.apply_spec_augment = False. To keep such "
            "masking, apply it in the DataLoader's collate_fn."
        )
    looping = "experts': it needs a Python number" in refusal
    if looping and any(hasattr(each, "set_experts_implementation") for each in model.modules()):
        return 'Call model.set_experts_implementation("grouped_mm"), if the model has that form.'
    return None
