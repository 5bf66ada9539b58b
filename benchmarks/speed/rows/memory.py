"""The coordinator's peak memory with the 100 MB model. It needs no clock, so each runs once."""

from dataclasses import replace

from benchmarks.speed import flower, harness
from benchmarks.speed.outcomes import Figure, Outcome
from benchmarks.speed.rows.large import LARGE


def measure(_: int) -> Outcome:
    watched = replace(LARGE, rounds=2, watch_memory=True)
    runs = [harness.run("local_network", replace(watched, pipelines=count)) for count in (4, 12)]
    few, many = (each.at("end").facts["validator_peak_bytes"] / 2**20 for each in runs)
    peer = flower.run(watched)
    figures = [
        Figure("Validator and its workers, 4 pipelines", few, "MiB"),
        Figure("Validator and its workers, 12 pipelines", many, "MiB"),
        Figure("  12 / 4", many / few, "x"),
        Figure("Flower's server, 4 clients", peer.at("end").facts["own_peak_bytes"] / 2**20, "MiB"),
    ]
    return Outcome(figures, [*runs, peer])
