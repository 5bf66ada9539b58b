"""Batches here take every row, so that no figure depends on the noise in the row count."""

import json
import multiprocessing
import shutil
from contextlib import suppress

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from tdml.core import AbandonedError, StorageError, TdmlError
from tdml.privacy.accounting import ROW_COUNT, Mechanism, epsilon_of
from tdml.privacy.plan import Privacy
from tdml.protocol.terms import Role
from tdml.storage.folder import FolderStore
from tdml.training.recipe import Recipe
from tdml_node.cli import main
from tdml_node.privacy.accounts import AccountStore, PrivacyLimitError
from tdml_node.privacy.budget import PrivacyBudget
from tdml_node.settings import NodeSettings

ROWS, ROUNDS, STEPS = 500, 4, 5


def columns(seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(ROWS, 6, generator=generator)
    return {"0": rows, "1": torch.randint(3, (ROWS,), generator=generator)}


class Member:
    """Each of its daemons is a fresh start from the disk."""

    def __init__(self, root):
        self.root, self.folder, self.file, self.now = root, root / "privacy", root / "rows", 0.0
        save_file(columns(), self.file)

    def daemon(self, home="home", **changes):
        settings = {"max_epsilon": 3.0, "datasets": {"visits": self.file}} | changes
        needed = dict.fromkeys(("rpc_url", "contract", "password"), "")
        places = {"home": self.root / home, "privacy_folder": self.folder}
        given = NodeSettings(role=Role.TRAINER, memory_bytes=1, **needed, **places, **settings)
        return PrivacyBudget(given, lambda: self.now)

    def seat(self, budget, name, epsilon, delta=1e-5):
        recipe = Recipe(
            optimizer="SGD",
            groups=(),
            batch_size=10_000,
            segments=1,
            rounds=ROUNDS,
            steps_per_round=STEPS,
            privacy=Privacy(epsilon, delta, 1.0),
        )
        return budget.seat(name, budget.files.identify(self.file), ROWS, recipe, 100)

    def run_job(self, name, epsilon, delta=1e-5, **daemon):
        budget = self.daemon(**daemon)
        budget.reserve(seat := self.seat(budget, name, epsilon, delta), 1)
        return [budget.charge(seat, round, 1) for round in range(1, ROUNDS + 1)]

    def left(self, **daemon):
        return self.daemon(**daemon).offer().left["visits"]

    def steps_charged(self):
        with AccountStore(self.folder).locked() as accounts:
            return sum(each.spent.steps for each in accounts.charges)


@pytest.fixture
def member(tmp_path):
    return Member(tmp_path)


def test_a_job_of_the_whole_budget_fits_exactly_and_leaves_nothing(member):
    assert member.left() == 3.0
    spent = [plan.epsilon for plan in member.run_job("first", 3.0)]
    assert spent == sorted(set(spent))
    assert 2.99 < spent[-1] <= 3.0
    assert member.left() < 0.25


def test_jobs_add_up_over_restarts_and_one_that_would_not_fit_costs_nothing(member):
    member.run_job("first", 2.0)
    left = member.left()
    with pytest.raises(PrivacyLimitError, match="--max-epsilon is 3"):
        member.run_job("second", left + 0.05)
    assert 1.0 < left == member.left() < 2.5
    member.run_job("third", left)


def test_it_counts_at_its_own_delta_whatever_the_job_claims(member):
    with pytest.raises(PrivacyLimitError, match="at delta 1e-05"):
        member.run_job("lax", 2.0, delta=0.1)
    assert member.steps_charged() == 0


def test_the_row_count_is_noised_once_and_charged_once(member, tmp_path_factory):
    plans = [member.run_job(name, 1.0)[0] for name in "ab"]
    with AccountStore(member.folder).locked() as accounts:
        assert accounts.history(*accounts.files).count(ROW_COUNT) == 1
    assert plans[0].rows == plans[1].rows
    others = [Member(tmp_path_factory.mktemp("other")) for _ in range(6)]
    assert len({each.seat(each.daemon(), "a", 1.0).plan.rows for each in others}) > 1


def test_a_limit_below_the_cost_of_the_row_count_releases_no_count(member):
    with pytest.raises(PrivacyLimitError):
        member.seat(member.daemon(max_epsilon=0.01), "a", 1.0)
    with AccountStore(member.folder).locked() as accounts:
        assert [each.noised_rows for each in accounts.files.values()] == [None]


@pytest.mark.parametrize("limit", [None, 100.0])
def test_a_run_lost_in_a_crash_is_charged_and_the_job_stops_at_its_own_epsilon(member, limit):
    budget = member.daemon(max_epsilon=limit)
    lost = budget.charge(member.seat(budget, "job", 2.0), 1, 1)
    budget = member.daemon(max_epsilon=limit)
    budget.reserve(seat := member.seat(budget, "job", 2.0), 1)
    plans = [budget.charge(seat, round, 1) for round in range(1, ROUNDS)]
    assert lost.epsilon < plans[0].epsilon < plans[-1].epsilon <= 2.0
    for ask in (lambda: budget.check(seat, ROUNDS), lambda: budget.charge(seat, ROUNDS, 1)):
        with pytest.raises(PrivacyLimitError, match="above its own 2"):
            ask()
    assert member.steps_charged() == ROUNDS * STEPS


def test_an_attempt_that_was_signed_is_never_run_again(member):
    budget = member.daemon()
    budget.charge(seat := member.seat(budget, "job", 2.0), 2, 1)
    budget.note_signing(seat, 2, 1)
    for earlier in ((2, 1), (1, 3)):
        with pytest.raises(AbandonedError, match="contradict"):
            member.daemon().charge(seat, *earlier)
    member.daemon().charge(seat, 2, 2)
    assert member.steps_charged() == 2 * STEPS


def test_a_lowered_limit_stops_a_running_job_where_it_is_reached(member):
    budget = member.daemon()
    budget.reserve(seat := member.seat(budget, "job", 3.0), 1)
    budget.charge(seat, 1, 1)
    (budget := member.daemon(max_epsilon=2.2)).reserve(seat, 2)
    assert budget.charge(seat, 2, 1).epsilon <= 2.2
    with pytest.raises(PrivacyLimitError, match=r"--max-epsilon is 2\.2"):
        budget.charge(seat, 3, 1)


@pytest.mark.parametrize("freed_by", ["leaving", "time"])
def test_a_running_job_keeps_its_share_from_another_daemon_until_it_is_over(member, freed_by):
    one, other = member.daemon(), member.daemon("other home")
    one.reserve(first := member.seat(one, "first", 2.5), 1)
    one.charge(first, 1, 1)
    with pytest.raises(PrivacyLimitError, match="spent or reserved"):
        other.reserve(member.seat(other, "second", 2.5), 1)
    if freed_by == "leaving":
        one.release(first)
    else:
        member.now += 101
    other.reserve(member.seat(other, "second", 2.5), 1)
    assert member.steps_charged() == STEPS


def test_daemons_that_charge_at_once_lose_no_charge_and_stay_within_the_limit(member):
    context = multiprocessing.get_context("fork")
    seats = [member.seat(member.daemon(), f"job {n}", 2.0) for n in range(4)]
    start, granted = context.Barrier(len(seats)), context.Value("i")

    def spend(seat):
        budget = member.daemon(seat.name.replace(" ", "-"))
        start.wait()
        for round in range(1, ROUNDS + 1):
            with suppress(PrivacyLimitError):
                budget.charge(seat, round, 1)
                with granted.get_lock():
                    granted.value += STEPS

    processes = [context.Process(target=spend, args=(seat,)) for seat in seats]
    for action in ("start", "join"):
        for process in processes:
            getattr(process, action)()

    def epsilon(steps):
        return epsilon_of([ROW_COUNT, Mechanism(1.0, seats[0].plan.noise_multiplier, steps)], 1e-5)

    assert [each.exitcode for each in processes] == [0] * len(seats)
    assert member.steps_charged() == granted.value
    assert epsilon(granted.value) <= 3.0 < epsilon(granted.value + STEPS)


def test_on_a_full_disk_no_run_is_granted(member, monkeypatch):
    def refuse(*_):
        raise StorageError("No space left on device.")

    seat = member.seat(budget := member.daemon(), "job", 2.0)
    monkeypatch.setattr(FolderStore, "write", refuse)
    with pytest.raises(StorageError):
        budget.charge(seat, 1, 1)


def _garble(*paths):
    for path in paths:
        path.write_bytes(path.read_bytes().replace(b'"steps":20', b'"steps":10'))


@pytest.mark.parametrize("name", ["accounts", "copy-of-accounts"])
@pytest.mark.parametrize("harm", [_garble, lambda path: path.unlink()])
def test_either_copy_of_the_accounts_is_enough(member, name, harm):
    member.run_job("first", 2.0)
    left = member.left()
    harm(member.folder / name)
    assert member.left() == left > 0


LOSSES = {
    "garbled": lambda folder: _garble(*folder.glob("*accounts")),
    "emptied": lambda folder: [path.write_bytes(b"") for path in folder.glob("*accounts")],
    "deleted": lambda folder: [path.unlink() for path in folder.glob("*accounts")],
    "folder deleted": shutil.rmtree,
    "older backup": lambda folder: shutil.copytree(
        folder.with_name("backup"), folder, dirs_exist_ok=True
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_accounts_that_are_damaged_or_lost_never_read_as_unspent(member, loss, caplog):
    member.left()
    shutil.copytree(member.folder, member.root / "backup")
    member.run_job("first", 2.0)
    LOSSES[loss](member.folder)
    assert member.left() == 0
    assert "what the rows have spent is unknown" in caplog.text
    with pytest.raises(PrivacyLimitError, match="Put the folder back"):
        member.run_job("second", 0.5)
    if loss in ("garbled", "emptied", "deleted"):
        assert member.left(home="a new home") == 0


def test_accounts_that_another_daemon_began_afresh_are_refused(member):
    member.run_job("first", 2.0)
    shutil.rmtree(member.folder)
    for number in range(3):
        member.run_job(f"job {number}", 0.5, home="a new home")
    assert member.left() == 0


EDITS = {
    "copied": lambda old: old,
    "shuffled": lambda old: {name: each.flip(0) for name, each in old.items()},
    "relabelled": lambda old: old | {"1": old["1"] + 1},
    "with other names and types": lambda old: {"x": old["0"].double(), "y": old["1"].int()},
    "with another column": lambda old: old | {"2": old["1"].clone()},
    "one row among new ones": lambda old: {
        name: torch.cat([each, old[name][7:8]]) for name, each in columns(seed=1).items()
    },
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_budget_follows_the_rows_to_another_file(member, edit):
    member.run_job("first", 2.5)
    member.file.unlink()
    member.file = member.root / "elsewhere"
    save_file(EDITS[edit](columns()), member.file)
    with pytest.raises(PrivacyLimitError, match="--max-epsilon"):
        member.run_job("second", 2.5, home="a new home")


def test_a_file_rewritten_in_place_keeps_its_budget_even_under_a_running_daemon(member):
    member.run_job("first", 2.5)
    before = (budget := member.daemon()).offer().left["visits"]
    save_file({name: 2 * each for name, each in columns().items()}, member.file)
    assert 0 < budget.offer().left["visits"] <= before < 2
    assert member.seat(budget, "second", 1.0).file not in _files_charged(member)


def _files_charged(member):
    with AccountStore(member.folder).locked() as accounts:
        return {each.file for each in accounts.charges}


def test_other_rows_have_their_own_budget_until_a_file_joins_the_two(member):
    member.run_job("first", 2.0)
    after_one, member.file = member.left(), member.root / "others"
    save_file(columns(seed=1), member.file)
    assert member.left() == 3.0
    member.run_job("second", 2.0)
    member.file = member.root / "both"
    save_file({name: torch.cat([columns(n)[name] for n in (0, 1)]) for name in "01"}, member.file)
    assert member.left() < after_one / 2


def test_without_its_fingerprints_a_file_is_taken_to_overlap_every_new_one(member):
    member.run_job("first", 2.5)
    next((member.folder / "fingerprints").iterdir()).write_bytes(b"")
    member.file = member.root / "others"
    save_file(columns(seed=1), member.file)
    assert member.left() < 2


@pytest.mark.parametrize(
    "wrong",
    [
        *({"max_epsilon": each} for each in (0, -1, float("nan"), float("inf"))),
        *({"delta": each} for each in (0, 1, float("nan"))),
        {"ranks": 2},
    ],
)
def test_a_limit_that_would_not_hold_is_refused(member, wrong):
    with pytest.raises(TdmlError, match=r"epsilon|delta"):
        member.daemon(**wrong)


def test_the_operator_can_see_what_is_spent(member, monkeypatch):
    def show(*flags):
        return CliRunner().invoke(main, ["privacy", "--privacy-folder", str(member.folder), *flags])

    monkeypatch.chdir(member.root)
    assert "no privacy accounts" in show().output
    spent = member.run_job("first", 2.0)[-1].epsilon
    assert show().output == f"{member.file}: epsilon {spent:.3f} at delta 1e-05 in 1 job(s)\n"
    assert json.loads(show("--json", "--delta", "1e-8").output)[0]["epsilon"] > spent
