from functools import partial

import torch

from tdml.arithmetic.portable.examples import noise
from tests.arithmetic.cases import Case
from tests.arithmetic.cases.products import given
from tests.arithmetic.checks import awkward

attention = partial(Case, "scaled_dot_product_attention.default")
HEADS = given((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 3))
SEEN = (noise(2, 1, 5, 7) > -0.5).index_fill(2, torch.tensor([3]), False)

CASES = [
    attention(*HEADS),
    attention(*HEADS, is_causal=True, scale=0.9),
    attention(*given(*[(1, 2, 33, 16)] * 3), None, 0.0, True),
    attention(*HEADS, is_causal=True, arithmetic="portable-fast", tolerance=2e-3),
    attention(*HEADS, SEEN),
    attention(*HEADS, noise(4, 1, 7)),
    attention(*HEADS, noise(2, 1, 5, 7).masked_fill(~SEEN, -torch.inf)),
    attention(*given((2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3)), enable_gqa=True),
    attention(*given((2, 4, 5, 8), (1, 7, 8), (2, 1, 7, 3))),
    attention(*given((1, 8), (9, 8), (9, 3))),
    attention(*given((0, 2, 5, 8), (0, 2, 5, 8), (0, 2, 5, 8))),
    attention(*HEADS, SEEN, 0.3, bits_only=True),
    attention(*given((4, 5, 1), (4, 2, 1), (4, 2, 3), values=awkward), bits_only=True),
]
