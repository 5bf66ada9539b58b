"""The rules by which a member spends its rows' privacy. It believes no figure of a job's."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tdml.core import AbandonedError, Digest, TdmlError
from tdml.privacy.accounting import (
    ROW_COUNT,
    Mechanism,
    epsilon_left,
    epsilon_of,
    has_accountant,
    require_accountant,
)
from tdml.privacy.calibration import make_plan
from tdml.privacy.noise import noised_count
from tdml.privacy.plan import Privacy, PrivacyPlan
from tdml.protocol.metadata import PrivacyOffer
from tdml.training.recipe import Recipe
from tdml_node.privacy.accounts import Accounts, AccountStore, Charge, PrivacyLimitError
from tdml_node.privacy.datasets import DatasetFiles
from tdml_node.settings import NodeSettings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrivateSeat:
    """One seat in a job that has privacy, on one file."""

    name: str
    """No other seat has it, on any chain."""
    file: Digest
    recipe: Recipe
    privacy: Privacy
    plan: PrivacyPlan
    patience_seconds: float
    """How long what it has reserved outlasts its last charge."""


class PrivacyBudget:
    """Without `max_epsilon` it still keeps the accounts, and holds each job to its own epsilon."""

    def __init__(self, settings: NodeSettings, clock: Callable[[], float] = time.time) -> None:
        self._settings, self._clock = settings, clock
        self._limit, self._delta = settings.max_epsilon, settings.delta
        if self._limit is not None:
            require_accountant()
        folder = settings.privacy_folder or settings.home / "privacy"
        self._store = AccountStore(folder, settings.home)
        self.files = DatasetFiles(self._store)
        self._logged: set[str] = set()
        self.changes = 0
        """Goes up whenever this process may have changed the `offer`."""

    def offer(self) -> PrivacyOffer | None:
        """For the listing. None if the node can do no private work."""
        settings = self._settings
        if not settings.datasets or settings.ranks > 1 or not has_accountant():
            return None
        if self._limit is None:
            return PrivacyOffer()
        left = {name: self._left(path, self._limit) for name, path in settings.datasets.items()}
        return PrivacyOffer(self._limit, self._delta, left)

    def seat(
        self, name: str, file: Digest, rows: int, recipe: Recipe, patience_seconds: float
    ) -> PrivateSeat:
        """The first seat on a file pays for its noised row count. `rows` is the exact one."""
        if recipe.privacy is None:
            raise PrivacyLimitError("The job has no epsilon.")
        with self._store.locked() as accounts:
            if (noised := accounts.files[file].noised_rows) is None:
                noised = noised_count(rows, ROW_COUNT.noise_multiplier)
                counted = {file: replace(accounts.files[file], noised_rows=noised)}
                self._check_limit(
                    accounts := replace(accounts, files=accounts.files | counted), file
                )
                self._save(accounts)
        plan = make_plan(recipe, noised)
        return PrivateSeat(name, file, recipe, recipe.privacy, plan, patience_seconds)

    def reserve(self, seat: PrivateSeat, first_round: int) -> None:
        """Set the rest of the job aside, so that no other takes it. Raises if that is too much.

        A seat that has begun goes on regardless, for as long as `charge` lets it.
        """
        recipe = seat.recipe
        rest = recipe.total_steps - recipe.steps_in(min(first_round, recipe.rounds)).start
        with self._store.locked() as accounts:
            taken = sum(each.spent.steps for each in accounts.charges if each.seat == seat.name)
            steps = max(0, min(rest, recipe.total_steps - taken))
            wanted = self._changed(released := _released(accounts, seat.name), seat, 0, steps)
            try:
                self._check_limit(wanted, seat.file)
            except PrivacyLimitError:
                if not taken:
                    raise
                wanted = released
            self._save(wanted)

    def charge(self, seat: PrivateSeat, round: int, attempt: int) -> PrivacyPlan:
        """Pay for one run of a round, before it begins. Nothing is ever paid back."""
        with self._store.locked() as accounts:
            if (round, attempt) <= accounts.signed.get(seat.name, (0, 0)):
                raise AbandonedError("New noise would contradict a commitment that it has signed.")
            accounts, epsilon = self._charged(accounts, seat, round)
            self._save(accounts)
            total = epsilon_of(accounts.history(seat.file), self._delta)
        _log.info("Its rows have spent epsilon %.3f at delta %g in all.", total, self._delta)
        return replace(seat.plan, epsilon=epsilon)

    def check(self, seat: PrivateSeat, round: int) -> None:
        """Raise if a round could not be charged now."""
        with self._store.locked() as accounts:
            self._charged(accounts, seat, round)

    def note_signing(self, seat: PrivateSeat, round: int, attempt: int) -> None:
        """Call it first. That attempt is then never run again, even if its result is lost."""
        with self._store.locked() as accounts:
            if (round, attempt) > accounts.signed.get(seat.name, (0, 0)):
                signed = accounts.signed | {seat.name: (round, attempt)}
                self._store.save(replace(accounts, signed=signed))

    def release(self, seat: PrivateSeat) -> None:
        """Free what it has reserved and not spent."""
        with self._store.locked() as accounts:
            if (released := _released(accounts, seat.name)) != accounts:
                self._save(released)

    def _charged(self, accounts: Accounts, seat: PrivateSeat, round: int) -> tuple[Accounts, float]:
        """The accounts after a run of the round, and the job's epsilon then."""
        asked = seat.privacy
        accounts = self._changed(accounts, seat, len(seat.recipe.steps_in(round)))
        epsilon = epsilon_of(accounts.history_of_seat(seat.name), asked.delta)
        if not epsilon <= asked.epsilon:
            raise PrivacyLimitError(
                f"Round {round} would bring the job to epsilon {epsilon:.3f}, above its own "
                f"{asked.epsilon:g}. A round that is run again is charged again."
            )
        self._check_limit(accounts, seat.file)
        return accounts, epsilon

    def _changed(
        self, accounts: Accounts, seat: PrivateSeat, steps: int, reserved: int | None = None
    ) -> Accounts:
        """With so many more steps spent. By default they come out of what is reserved."""
        now, plan = self._clock(), seat.plan
        blank = Charge(
            seat.name, seat.file, Mechanism(plan.sampling_rate, plan.noise_multiplier, 0)
        )

        def is_own(each: Charge) -> bool:
            return Charge(each.seat, each.file, replace(each.spent, steps=0)) == blank

        old = next(filter(is_own, accounts.charges), blank)
        new = replace(
            old,
            spent=replace(old.spent, steps=old.spent.steps + steps),
            reserved_steps=max(0, old.reserved(now) - steps) if reserved is None else reserved,
            reserved_until=now + seat.patience_seconds,
        )
        return replace(accounts, charges=(*(c for c in accounts.charges if not is_own(c)), new))

    def _check_limit(self, accounts: Accounts, file: Digest) -> None:
        if self._limit is None:
            return
        epsilon = epsilon_of(accounts.history(file, self._clock()), self._delta)
        if not epsilon <= self._limit:
            raise PrivacyLimitError(
                f"The job would bring its rows to epsilon {epsilon:.3f} at delta {self._delta:g}, "
                f"with what others have spent or reserved, and --max-epsilon is {self._limit:g}."
            )

    def _left(self, path: Path, limit: float) -> float:
        """Nothing, if it cannot tell. The daemon stays up, since it may have bonds to defend."""
        try:
            file = self.files.identify(path)
            with self._store.locked() as accounts:
                history = accounts.history(file, self._clock())
        except TdmlError as error:
            if str(error) not in self._logged:
                self._logged.add(str(error))
                _log.error("It takes no job on %s. %s", path, error)
            return 0.0
        if accounts.files[file].noised_rows is not None:
            history.remove(ROW_COUNT)  # which is part of every job's own epsilon
        left = epsilon_left(history, limit, self._delta)
        return left if left == limit else math.floor(100 * left) / 100

    def _save(self, accounts: Accounts) -> None:
        self._store.save(accounts)
        self.changes += 1


def _released(accounts: Accounts, seat: str) -> Accounts:
    charges = (
        replace(each, reserved_steps=0) if each.seat == seat else each
        for each in accounts.charges
        if each.seat != seat or each.spent.steps
    )
    return replace(accounts, charges=tuple(charges))
