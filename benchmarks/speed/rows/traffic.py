"""What a round costs a trainer's link and disk, with sparse updates and audits of whole rounds."""

from benchmarks.speed import harness
from benchmarks.speed.harness import Timeline
from benchmarks.speed.outcomes import Figure, Outcome
from benchmarks.speed.workload import Workload

WORKLOAD = Workload("medium", 50, 10, batch_size=8, lr=1e-4, compression="sparse")


def measure(repeats: int) -> Outcome:
    """The draw differs from run to run, so each figure is the mean over all of them."""
    return summarise([harness.run("metered_links", WORKLOAD) for _ in range(repeats)])


def summarise(runs: list[Timeline]) -> Outcome:
    rounds, seats = runs[0].workload.rounds, runs[0].workload.pipelines * len(runs)
    model_bytes = runs[0].at("end").facts["model_bytes"]

    def models(prefix: str, since: str, until: str = "last round") -> float:
        """For one pipeline."""
        spans = [(run.at(since).facts, run.at(until).facts) for run in runs]
        counted = (b[name] - a[name] for a, b in spans for name in a if name.startswith(prefix))
        return sum(counted) / seats / model_bytes

    def up(prefix: str) -> float:
        return models(prefix, "submitted") / rounds

    def later(prefix: str) -> float:
        return models(prefix, "first round") / (rounds - 1)

    def count(name: str) -> float:
        return sum(run.at("end").facts[name] for run in runs)

    figures = [
        Figure("The model", model_bytes / 1e6, "MB"),
        Figure("Up in a round, with audits and the last hand-in", up("up"), "models"),
        Figure("  in all", up("up") * model_bytes / 1e3, "kB"),
        Figure("  to the chain", up("up to chain") * model_bytes / 1e3, "kB"),
        Figure("Down in a round after the first", later("down"), "models"),
        Figure("  in all", later("down") * model_bytes / 1e3, "kB"),
        Figure("  from the chain", later("down from chain") * model_bytes / 1e3, "kB"),
        Figure(
            "The first download, with rows", models("down", "submitted", "first round"), "models"
        ),
        Figure("A trainer writes in a round after the first", later("written"), "models"),
        Figure("Rounds of all pipelines", rounds * seats, ""),
        Figure("  drawn for audit", count("drawn"), ""),
        Figure("  replayed, as drawn, suspect or overdue", count("replayed"), ""),
    ]
    return Outcome(figures, runs)
