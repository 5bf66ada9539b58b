"""What each codec saves: bytes counted on the wire, and a round's time over slow links."""

import torch
from torch import nn

from benchmarks.speed import harness
from benchmarks.speed.models import build_model
from benchmarks.speed.outcomes import Figure, Outcome
from benchmarks.speed.workload import Workload
from tdml.compression import CODECS, codec
from tdml.core.tensors import TensorSpec, pack

_LINK_BITS_PER_SECOND = 10**7


def measure(_: int) -> Outcome:
    """A one-step round is audited from its start. A longer one must upload a checkpoint too."""
    figures, runs = [], []
    for steps, rounds in ((10, 5), (1, 3)):
        for name in (None, *CODECS):
            workload = Workload(
                "cnn", rounds, steps, compression=name, link_bits_per_second=_LINK_BITS_PER_SECOND
            )
            runs.append(harness.run("local_network", workload))
            warm, model = runs[-1].warm_round, build_model(workload)
            sent, fetched = (
                warm.facts[key] / workload.pipelines for key in ("sent_bytes", "fetched_bytes")
            )
            update = _update_bytes(model, name)
            figures += [
                Figure(f"{name or 'none'}, {steps}-step rounds: time a round", warm.seconds, "s"),
                Figure("  a trainer's update", update / 1e3, "kB"),
                Figure("  audit and protocol", (sent - update) / 1e3, "kB"),
                Figure("  all that it uploads", sent / 1e3, "kB"),
                Figure("  all that it downloads", fetched / 1e3, "kB"),
            ]
    saving = _update_bytes(model, None) / _update_bytes(model, "sparse")
    return Outcome([*figures, Figure("Update bytes, none / sparse", saving, "x")], runs)


def _update_bytes(model: nn.Module, compression: str | None) -> int:
    """Every encoding has a size that is known in advance. Buffers travel as they are."""
    specs = {name: TensorSpec.of(buffer) for name, buffer in model.named_buffers()}
    for name, parameter in model.named_parameters():
        specs |= codec(compression).specs(name, TensorSpec.of(parameter))
    blank = {name: torch.zeros(spec.shape, dtype=spec.torch_dtype) for name, spec in specs.items()}
    return sum(map(len, pack(blank)))
