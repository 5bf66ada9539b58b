import numpy as np
import pytest

from tdml.coding import FAMILIES, bibd, coset, design, paley
from tdml.core import JobError


@pytest.mark.parametrize("workers", [7, 11, 13, 15, 21, 31, 57, 73, 91, 133])
def test_any_two_workers_of_a_bibd_share_equally_many_parts(workers):
    shared = bibd(workers).T @ bibd(workers)
    assert len(set(shared[~np.eye(workers, dtype=bool)])) == 1


@pytest.mark.parametrize("workers", [5, 13, 17])
def test_paley_graphs_are_strongly_regular(workers):
    graph, quarter = paley(workers), (workers - 1) // 4
    assert (graph @ graph == quarter * (np.eye(workers) + 1) - graph).all()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("m", [1, 2, 4])
def test_every_size_gives_a_biregular_design_or_names_one_that_does(family, m):
    for workers in range(25):
        try:
            assignment = design(family, workers, m)
        except JobError as error:
            workers = int(str(error).split("Use ")[1].split()[0])
            assignment = design(family, workers, m)
        assert assignment.shape[1] == workers
        assert np.ptp(assignment.sum(axis=0)) == np.ptp(assignment.sum(axis=1)) == 0
        assert assignment[0].sum() >= m


@pytest.mark.parametrize(
    ("family", "workers", "m", "advice"),
    [
        ("bibd", 8, 2, "Use 7 or 11 workers"),
        ("bibd", 7, 4, "Use 11 workers"),
        ("paley", 9, 2, "Use 5 or 13 workers"),
        ("coset", 7, 2, "Use 6 or 8 workers"),
        ("biregular", 4, 2, "Use 10 workers"),
        ("repetition", 7, 2, "Use 6 or 8 workers"),
        ("paley", 10**9, 2, "Use 1021 workers"),
        ("coset", 8, 5000, "Lower m"),
        ("ring", 8, 2, "repetition"),
    ],
)
def test_an_impossible_design_is_refused_with_the_nearest_sizes(family, workers, m, advice):
    with pytest.raises(JobError, match=advice):
        design(family, workers, m)


def test_a_singular_coset_graph_is_refused():
    with pytest.raises(JobError, match="singular"):
        coset(12, (0, 1, 4, 7, 8))
