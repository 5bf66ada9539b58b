"""What a client is told of a card's kernels before it pays, on nodes that exist only as records."""

import sys
import warnings
from functools import cache
from unittest.mock import patch

import pytest
import torch
from msgspec.structs import replace
from torch import nn

from tdml.core import JobWarning, encode
from tdml.core.blobs import DiscardedBlobs
from tdml.graph.runtime import card_kernels
from tdml.protocol.metadata import listing_of
from tdml_client import card_warnings
from tdml_client.preparation import Target, prepare
from tests import cards
from tests.client.test_posting import network, offer, prepared
from tests.end_to_end.jobs import small_job
from tests.graph import zoo
from tests.scheduling.postings import PROFILE, trainer, validator
from tests.training.harness import Trial, job_for


class Product(nn.Module):
    def forward(self, x):
        return x.clone().scatter_reduce_(1, x.argsort(1) // 2, x.tanh(), "prod")


def with_card(node):
    listing = listing_of(node)
    listing = replace(listing, hardware=replace(listing.hardware, device="cuda"))
    return replace(node, listing=encode(listing))


def spec_of(case):
    return prepare(job_for(case), Target(1), lambda _: DiscardedBlobs()).spec


@cache
def mixed():
    """One layer that is replaced on the card, one that runs on the CPU, and one that fails."""
    layers = nn.Conv1d(2, 2, 1), nn.ReflectionPad1d(1), nn.AdaptiveAvgPool1d(3), nn.Flatten()
    model = nn.Sequential(*layers, Product(), nn.Linear(6, 3))
    return spec_of(zoo.Case(model, nn.CrossEntropyLoss(), zoo.classes(2, 8)))


def said(spec, *nodes):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", JobWarning)
        card_warnings.warn_of_card_kernels(spec, nodes)
    return [str(each.message) for each in caught]


def test_nothing_is_said_where_no_card_could_be_hired_or_the_job_is_portable():
    assert said(mixed(), trainer(0), validator(1)) == []
    portable = replace(mixed(), recipe=replace(mixed().recipe, arithmetic="portable"))
    assert said(portable, with_card(trainer(0))) == []


def test_a_trainers_card_names_the_layers_that_fail_and_those_that_are_slow():
    failing, slow = said(mixed(), trainer(0), with_card(trainer(1)))
    assert "for scatter_reduce_ in layer '4'. " in failing and "will fail" in failing
    assert "for adaptive_avg_pool1d in layer '2'. " in slow and "slow" in slow


def test_a_card_that_the_validator_cannot_replay_counts_only_under_screening():
    listed = {"profiles": (replace(PROFILE, device="cuda A"),)}
    nodes = [*network(), card := with_card(trainer("card", listed=listed))]
    assert card not in offer(nodes).computing
    assert card in offer(nodes, prepared(replay="screen"), replay="screen").computing


def test_a_validators_card_takes_no_gradients():
    (failing,) = said(mixed(), trainer(0), with_card(validator(1)))
    assert "for scatter_reduce_ in layer '4'. " in failing


def test_a_card_on_the_first_release_fails_at_all_of_them():
    (failing,) = said(mixed(), with_card(trainer(0, versions=(1,))))
    assert all(f"layer '{layer}'" in failing for layer in "124") and "'model'" not in failing


@pytest.mark.parametrize("covered", [False, True])
def test_portable_is_suggested_only_if_it_covers_the_model(covered, monkeypatch):
    monkeypatch.setattr(card_warnings, "is_portable", lambda op: covered or "conv" not in op)
    assert ['"portable"' in each for each in said(mixed(), with_card(trainer(0)))] == [covered] * 2


@pytest.mark.slow
def test_a_quote_has_the_warning(client, monkeypatch):
    job = small_job(nn.Sequential(nn.Linear(12, 6), Product(), nn.Linear(6, 3)))
    monkeypatch.setattr(card_warnings, "_has_card", lambda _: True)
    assert any("scatter_reduce_ in layer '1'" in each for each in client.quote(job).warnings)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", cards.RACING)
def test_a_layer_is_called_slow_just_if_a_card_would_copy_it_to_the_cpu(name):
    trial, moved = Trial(job_for(cards.racing(name))), []
    to_cpu = torch.Tensor.cpu

    def spy(tensor):
        moved.append(sys._getframe(1).f_code.co_filename == card_kernels.__file__)
        return to_cpu(tensor)

    with patch.object(torch.Tensor, "is_cuda", True), patch.object(torch.Tensor, "cpu", spy):
        trial.train()
    assert len(said(trial.spec, with_card(trainer(0)))) == any(moved)
