"""A site's ledger of all that it has spent, and the limits on it.

A round is charged, on disk, before it is trained. So an update counts whether or not the server accepts it,
and a kill can only overcharge. The file lies outside any run's folder and is never moved aside.
"""

from bisect import bisect_left
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from silonorm.core.errors import RunError
from silonorm.core.files import StorageError, read_json, write_failure, write_json
from silonorm.privacy.accounting import Charge, epsilon, format_epsilon, quick_epsilon
from silonorm.privacy.policy import PrivacyPolicy
from silonorm.privacy.settings import NoiseSettings, Unit

LEDGER_FORMAT = 1


class _Entry(BaseModel):
    study: str
    run_id: str
    charge: Charge


class _Ledger(BaseModel):
    format: int = LEDGER_FORMAT
    entries: list[_Entry]


@dataclass(frozen=True)
class Budget:
    """One run's view of the ledger."""

    path: Path
    study: str
    run_id: str
    settings: NoiseSettings
    policy: PrivacyPolicy | None

    def spent(self, tight: bool) -> tuple[float | None, float | None]:
        """This run's ε so far, against the server and against a fellow site. None if it adds no noise."""
        if not self.settings.noise_multiplier:
            return None, None
        charges, bound = self._of_this_run(self._read()), epsilon if tight else quick_epsilon
        fellow = [charge.against_a_fellow_site() for charge in charges]
        return bound(charges, self.settings.delta), bound(fellow, self.settings.delta)

    def require_record(self) -> None:
        """For a site that is known to have trained in this run."""
        if not self._of_this_run(self._read()):
            raise StorageError(
                f"The privacy ledger {self.path} lacks the rounds that this run has trained. Restore it.",
                "its privacy ledger lacks the rounds that it has trained, and must be restored",
            )

    def affordable_rounds(self, per_round: Charge, wanted: int) -> int:
        """How many of `wanted` further rounds the limits allow."""
        entries, counts = self._read(), range(1, wanted + 1)
        if not self._excess(entries, per_round.times(wanted)):
            return wanted
        return bisect_left(
            counts, True, key=lambda count: bool(self._excess(entries, per_round.times(count)))
        )

    def spend(self, charge: Charge, rounds_left: int = 1) -> None:
        """If all the `rounds_left` fit, so does this one, and their total is the same in each round."""
        with self._locked():
            entries = self._read()
            if excess := self._excess(entries, charge.times(rounds_left)) and self._excess(entries, charge):
                raise RunError(
                    f"its privacy budget is spent: this round would bring {excess}. To finish with the "
                    "rounds that are done, resume with `rounds` set to their number."
                )
            entry = _Entry(study=self.study, run_id=self.run_id, charge=charge.times(0))
            same = next((old for old in entries if _without_steps(old) == entry), None)
            if same is None:
                entries.append(same := entry)
            same.charge = charge.model_copy(update={"steps": same.charge.steps + charge.steps})
            write_json(self.path, _Ledger(entries=entries).model_dump(mode="json"))

    def _excess(self, entries: list[_Entry], charge: Charge) -> str | None:
        settings, policy = self.settings, self.policy
        if policy and policy.max_epsilon:
            total = _total(
                [*(entry.charge for entry in entries), charge], policy.max_epsilon, policy.delta, policy.unit
            )
            if total > policy.max_epsilon:
                return (
                    f"ε over all its studies to {format_epsilon(total)}, and its policy allows "
                    f"{policy.max_epsilon:g} (policy.privacy.max_epsilon)"
                )
        if settings.max_epsilon:
            total = _total([*self._of_this_run(entries), charge], settings.max_epsilon, settings.delta)
            if total > settings.max_epsilon:
                return f"ε to {format_epsilon(total)}, and privacy.max_epsilon is {settings.max_epsilon:g}"
        return None

    def _of_this_run(self, entries: list[_Entry]) -> list[Charge]:
        return [entry.charge for entry in entries if entry.run_id == self.run_id]

    def _read(self) -> list[_Entry]:
        if not self.path.exists():
            return []
        try:
            return _Ledger.model_validate(read_json(self.path, LEDGER_FORMAT)).entries
        except (ValidationError, StorageError) as error:
            raise StorageError(
                f"The privacy ledger {self.path} cannot be read. Restore it: without it, ε is unknown.",
                "its privacy ledger cannot be read, and must be restored",
            ) from error

    def _locked(self) -> AbstractContextManager[object]:
        """Two jobs may train on one site's data at once."""
        try:
            return FileLock(self.path.with_name(f".{self.path.name}.lock")).acquire()
        except OSError as error:
            raise StorageError(
                f"{write_failure(self.path, error)} Set policy.privacy.ledger to a file that can be written.",
                "its privacy ledger cannot be written",
            ) from error


def _total(charges: list[Charge], limit: float, delta: float, unit: Unit | None = None) -> float:
    """As tight as it takes to tell whether `limit` holds."""
    steps: Counter[Charge] = Counter()
    for charge in charges:
        steps[charge.times(0)] += charge.steps
    merged = [kind.model_copy(update={"steps": count}) for kind, count in steps.items()]
    bound = quick_epsilon(merged, delta, unit)
    return bound if bound <= limit else epsilon(merged, delta, unit)


def _without_steps(entry: _Entry) -> _Entry:
    return entry.model_copy(update={"charge": entry.charge.times(0)})
