import torch

from tdml.training.checksums import _all_sums, _sums


def test_the_sums_on_the_host_are_those_that_a_card_takes():
    values = torch.randn(8, 3, 40, 40, generator=torch.Generator().manual_seed(0))
    kinds = torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64
    gradients = [values.to(kind) for kind in kinds]
    gradients += [values.contiguous(memory_format=torch.channels_last), gradients[-1].conj()]
    gradients += [values[:0], values[0, 0, 0, 0]]
    for seed in (0, 12_345, 2**63 + 7):
        assert _all_sums(gradients, seed) == [int(n) for g in gradients for n in _sums(g, seed)]
