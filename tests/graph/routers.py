"""Mixtures of experts as people write them by hand."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.graph import zoo

WIDTH = 8


def by_where(experts, x, weights, chosen):
    out = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        rows, slots = torch.where(chosen == number)
        out.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
    return out


def by_nonzero_skipping(experts, x, weights, chosen):
    out = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        hit = chosen == number
        rows = hit.any(-1).nonzero().squeeze(-1)
        if rows.numel() == 0:
            continue
        gate = (weights * hit).sum(-1, keepdim=True)
        out = out.index_add(0, rows, expert(x.index_select(0, rows)) * gate[rows])
    return out


def by_mask_skipping(experts, x, weights, chosen):
    out = torch.zeros_like(x)
    for slot in range(chosen.shape[1]):
        for number, expert in enumerate(experts):
            mask = chosen[:, slot] == number
            if mask.any():
                out[mask] += weights[mask, slot].unsqueeze(-1) * expert(x[mask])
    return out


def by_one_hot(experts, x, weights, chosen):
    out = torch.zeros_like(x)
    masks = F.one_hot(chosen, len(experts)).permute(2, 1, 0)
    for number, expert in enumerate(experts):
        slots, rows = torch.where(masks[number])
        if len(rows):
            picked = x[None, rows].reshape(-1, WIDTH)
            out.index_add_(0, rows, expert(picked) * weights[rows, slots, None])
    return out


def through_a_view(experts, x, weights, chosen):
    out = x.new_zeros(x.shape[0], 2, WIDTH // 2)
    flat = out.view(-1, WIDTH)
    for number, expert in enumerate(experts):
        mask = chosen[:, 0] == number
        if mask.sum().item() > 0:
            flat[mask] = expert(x[mask]) * weights[mask][:, :1]
    return out.flatten(1)


def with_a_capacity(experts, x, weights, chosen):
    out = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        rows = (chosen[:, 0] == number).nonzero(as_tuple=True)[0][:5]
        out[rows] = expert(x[rows]) * weights[rows, :1]
    return out


STYLES = [by_where, by_nonzero_skipping, by_mask_skipping, by_one_hot, through_a_view]
STYLES.append(with_a_capacity)


class Mixture(nn.Module):
    """Its last expert never gets a token."""

    def __init__(self, route, experts=3):
        super().__init__()
        self.route, self.gate = route, nn.Linear(WIDTH, experts)
        self.gate.bias.data[-1] = -50
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(experts)
        )

    def forward(self, x):
        flat = x.reshape(-1, WIDTH)
        weights, chosen = self.gate(flat).softmax(-1).topk(2)
        return x + self.route(self.experts, flat, weights, chosen).view_as(x)


def mixture(route, experts=3):
    layers = nn.Linear(WIDTH, WIDTH), Mixture(route, experts), nn.Flatten(), nn.Linear(3 * WIDTH, 3)
    return zoo.Case(nn.Sequential(*layers), F.cross_entropy, zoo.classes(3, WIDTH))
