import pytest
from msgspec import structs

from benchmarks.byzantine.arena import wallet_of
from tdml.core import encode
from tdml.modes import mode_named
from tdml.protocol.metadata import listing_of
from tdml.protocol.terms import Role
from tdml_client import JobError
from tdml_client.job import mode_name
from tdml_client.staffing import choose_staff
from tests.end_to_end.jobs import small_job
from tests.scheduling.postings import trainer

ROLES = {"v": Role.VALIDATOR, "s": Role.SERVER, "t": Role.TRAINER}


def network(text):
    """A letter for each node's role: upper case for one of this release, lower for an old one."""
    return [
        trainer(n, versions=(1, 2) if c.isupper() else (1,), role=ROLES[c.lower()], admitted=True)
        for n, c in enumerate(text)
    ]


def choose(nodes, mode=None, **settings):
    job = small_job(**{"pipelines": 2} | settings)
    return choose_staff(job, mode or mode_named(mode_name(job)), nodes)


@pytest.mark.parametrize(
    ("nodes", "settings", "version"),
    [
        ("VSSTT", {}, 2),
        ("VsSStTT", {}, 2),
        ("vVVSSTT", {}, 2),
        ("V", {}, 2),  # it waits for nodes of either kind
        ("VSSTt", {}, 1),
        ("VSsTT", {}, 1),
        ("vSSTT", {}, 1),
        ("VvSSTT", {}, 1),  # or nobody could hear an appeal
        ("VvSSTT", {"panel": []}, 2),
        ("vVSSTT", {"validator": wallet_of(0).address, "panel": []}, 1),
        ("VSSTTtt", {"stages": 2}, 1),
        ("VSSTTtt", {"pipelines": None}, 2),
        ("VsTT", {"mode": "gradient"}, 1),
    ],
)
def test_only_old_nodes_that_the_job_needs_force_version_1(nodes, settings, version, recwarn):
    mode = mode_named(settings.get("mode", "local-steps"))
    job = small_job(**{"pipelines": 2} | settings)
    staff = choose_staff(job, mode, registered := network(nodes))
    assert staff.execution_version == version
    old = [n.address for n in registered if listing_of(n).execution_versions == (1,)]
    assert (version == 1) == any(address in str(w.message) for address in old for w in recwarn)
    assert version == 1 or not {n.address for n in staff.servers + staff.trainers} & set(old)


def test_a_federated_job_counts_only_the_members_that_hold_its_rows():
    nodes = network("VSSTTtt")
    for n in (5, 6):
        listing = structs.replace(listing_of(nodes[n]), datasets=("clinic",))
        nodes[n] = structs.replace(nodes[n], listing=encode(listing))
    assert choose(nodes, train="clinic").execution_version == 1


def test_a_mode_that_old_nodes_lack_is_refused_with_the_nodes_to_upgrade():
    class Later(mode_named("local-steps")):
        first_version = 2

    assert choose(network("VvSSTT"), Later).execution_version == 2
    nodes = network("VSSTt")
    with pytest.raises(JobError, match=f"needs execution version 2.*trainer {nodes[4].address}"):
        choose(nodes, Later)


@pytest.mark.parametrize(
    "setting", [{"epochs": 1}, {"outer_lr": 0.5}, {"optimizer_state": "keep"}], ids=str
)
def test_a_setting_that_old_nodes_lack_is_refused_by_name(setting):
    assert choose(network("VvSSTT"), **setting).execution_version == 2
    with pytest.raises(JobError, match=f"needs execution version 2 for {next(iter(setting))}"):
        choose(network("VSSTt"), **setting)
