"""The form in which a stage's state goes from one round to the next.

A state's keys are "slot/parameter". In a sparse job each large tensor is rounded to 4 or 8 bits,
and stored as several, under "slot.field/parameter". Any other tensor is stored as it is: a scalar,
a small one, one of float64, or one that is not finite.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from tdml.compression.rounding import Floats, Logarithmic, Rounding, Signed, dither
from tdml.core import FormatError, derive_seed
from tdml.core.tensors import TensorSpec, whole
from tdml.training.optimizers import DIVISOR_POWERS, slot_specs
from tdml.training.spec import Assignment, JobSpec
from tdml.training.updates import delta_spec

RESIDUAL = "residual"
"""The slot for what a parameter's updates have left out so far."""
MIN_ROUNDED_SIZE = 1024

_ROUNDINGS: dict[str, Rounding] = {
    **dict.fromkeys((*DIVISOR_POWERS, "acc_delta"), Logarithmic()),
    **dict.fromkeys(("exp_avg", "momentum_buffer", RESIDUAL), Signed(4)),
    "grad_avg": Signed(8),
}
_DIVISORS_OF = {"exp_avg": ("exp_avg_sq", "exp_inf"), "grad_avg": ("square_avg",)}
"""These are stored over their divisor. Otherwise a small one, rounded up to the levels that suit
its larger neighbours, would be divided by its own small divisor and make a huge step."""
_MOST_CENTRED = 1 - 2**-6
"""Centred RMSprop takes the root of `square_avg - grad_avg ** 2`, which must stay positive."""
_ROUNDED_DTYPES = ("float32", "bfloat16", "float16")

Slots = dict[str, Tensor]


class StateCodec:
    """Both ways it works on one parameter at a time."""

    def __init__(self, spec: JobSpec) -> None:
        self._recipe = recipe = spec.recipe
        trained = {t.name: t.spec for t in spec.program.tensors if t.role == "trainable"}
        self._slots: dict[str, dict[str, TensorSpec]] = {name: {} for name in trained}
        for group in recipe.groups if recipe.keeps_optimizer else ():
            for name in trained.keys() & group.names:
                self._slots[name] = slot_specs(recipe.optimizer_of(group), group, trained[name])
        for name, weight in trained.items() if recipe.error_feedback else ():
            if weight.torch_dtype.is_floating_point and weight.size_bytes:
                self._slots[name][RESIDUAL] = delta_spec(weight)

    def specs(self, name: str) -> dict[str, TensorSpec]:
        """What is stored for a parameter that has stepped and is finite, less the scalars."""
        stored: dict[str, TensorSpec] = {}
        for slot, spec in self._slots[name].items():
            if rounding := self._rounding(name, slot):
                fields = rounding.specs(math.prod(spec.shape)).items()
                stored |= {f"{slot}.{field}/{name}": each for field, each in fields}
            else:
                stored[f"{slot}/{name}"] = spec
        return stored

    def encode(self, state: Mapping[str, Tensor], place: Assignment) -> dict[str, Tensor]:
        """The stage plan decides no bit, so the holders of a tied weight round it alike."""
        stored: dict[str, Tensor] = {}
        for name, slots in by_parameter(state).items():
            rounded: dict[str, Floats] = {}
            for slot in sorted(slots, key=_DIVISORS_OF.__contains__):
                if packed := self._pack(name, slot, slots[slot], rounded, place):
                    stored |= {f"{slot}.{field}/{name}": each for field, each in packed.items()}
                else:
                    stored[f"{slot}/{name}"] = slots[slot]
        return stored

    def decode(self, stored: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """From untrusted tensors. The optimizer checks those of its own that were not rounded."""
        for name, held in by_parameter(stored).items():
            fields: dict[str, Slots] = defaultdict(dict)
            for key, value in held.items():
                slot, dot, field = key.partition(".")
                if dot:
                    fields[slot][field] = value
                    continue
                if slot == RESIDUAL:
                    self._check_residual(name, value)
                yield f"{slot}/{name}", value
            rounded: dict[str, Floats] = {}
            for slot in sorted(fields, key=_DIVISORS_OF.__contains__):
                try:
                    if slot in held:
                        raise FormatError("it is there twice")
                    rounded[slot] = self._unpack(name, slot, fields[slot], rounded)
                except FormatError as error:
                    key = f"{slot}/{name}"[:80]
                    raise FormatError(f"Cannot read {key!r} of a carried state: {error}.") from None
                yield f"{slot}/{name}", _as_tensor(rounded[slot], self._slots[name][slot])

    def _check_residual(self, name: str, residual: Tensor) -> None:
        due = self._slots.get(name, {}).get(RESIDUAL)
        if TensorSpec.of(residual) != due or not residual.isfinite().all():
            raise FormatError(f"No round can leave the residual that is carried for {name[:80]!r}.")

    def _rounding(self, name: str, slot: str) -> Rounding | None:
        spec = self._slots.get(name, {}).get(slot)
        if not self._recipe.error_feedback or spec is None or spec.dtype not in _ROUNDED_DTYPES:
            return None
        return _ROUNDINGS[slot] if math.prod(spec.shape) >= MIN_ROUNDED_SIZE else None

    def _pack(
        self, name: str, slot: str, tensor: Tensor, rounded: dict[str, Floats], place: Assignment
    ) -> Slots | None:
        """`rounded` has the values of the parameter's slots that were packed before this one."""
        rounding, recipe = self._rounding(name, slot), self._recipe
        if rounding is None or TensorSpec.of(tensor) != self._slots[name][slot]:
            return None
        values = whole(tensor.detach()).to("cpu", torch.float32).reshape(-1).numpy()
        if slot in _DIVISORS_OF:
            if (sizes := _gradient_sizes(slot, rounded)) is None:
                return None
            values = _ratios(values, sizes)
            if slot == "grad_avg" and np.isfinite(values).all():
                values.clip(-_MOST_CENTRED, _MOST_CENTRED, out=values)
        when = recipe.first_step, place.round, place.pipeline
        if packed := rounding.pack(values, dither(derive_seed(recipe.seed, *when, slot, name))):
            rounded[slot] = values
        return packed

    def _unpack(self, name: str, slot: str, fields: Slots, rounded: Mapping[str, Floats]) -> Floats:
        if (rounding := self._rounding(name, slot)) is None:
            raise FormatError("this job rounds no such tensor")
        size = math.prod(self._slots[name][slot].shape)
        if {field: TensorSpec.of(each) for field, each in fields.items()} != rounding.specs(size):
            raise FormatError("its fields do not have the names, dtypes and shapes that are due")
        values = rounding.unpack(fields, size)
        if slot in _DIVISORS_OF:
            if (sizes := _gradient_sizes(slot, rounded)) is None:
                raise FormatError("its divisor is missing")
            with np.errstate(over="ignore"):
                values *= sizes
        return values


def by_parameter(state: Mapping[str, Tensor]) -> dict[str, Slots]:
    grouped: dict[str, Slots] = defaultdict(dict)
    for key, value in state.items():
        slot, _, name = key.partition("/")
        grouped[name][slot] = value
    return grouped


def split_residuals(stored: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The optimizer's tensors, and the residuals'."""
    prefixes = f"{RESIDUAL}/", f"{RESIDUAL}."
    residuals = {key: value for key, value in stored.items() if key.startswith(prefixes)}
    return {key: value for key, value in stored.items() if key not in residuals}, residuals


def _gradient_sizes(slot: str, rounded: Mapping[str, Floats]) -> Floats | None:
    for divisor in _DIVISORS_OF[slot]:
        if divisor in rounded:
            return np.sqrt(rounded[divisor]) if DIVISOR_POWERS[divisor] == 2 else rounded[divisor]
    return None


def _ratios(values: Floats, sizes: Floats) -> Floats:
    """Where a divisor has underflowed to zero, the mean is next to nothing too."""
    with np.errstate(over="ignore", invalid="ignore"):
        ratios = values / (sizes if sizes.min() else np.where(sizes > 0, sizes, np.inf))
    return np.asarray(ratios, np.float32)


def _as_tensor(values: Floats, spec: TensorSpec) -> Tensor:
    tensor = torch.from_numpy(values).view(spec.shape)
    if spec.dtype == "float16":  # whose largest values can have been rounded up
        tensor = tensor.clamp(*(sign * torch.finfo(torch.float16).max for sign in (-1, 1)))
    return tensor.to(spec.torch_dtype)
