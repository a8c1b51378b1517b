"""What a site keeps beyond any one run to protect its patients: its privacy ledger and its key.

The server names the study, and with it the run's folder, so at a real site neither is kept in there.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from silonorm.core.errors import RunError
from silonorm.data.site_file import SiteFile, key_path
from silonorm.federation.messages import Request, Train
from silonorm.federation.site.secure import Keyring
from silonorm.federation.site.train import round_charge
from silonorm.methods.workbench import Workbench
from silonorm.privacy.accounting import Budget
from silonorm.privacy.masks import Endorser
from silonorm.privacy.policy import SecurePolicy, SitePolicy
from silonorm.study import Study


@dataclass
class Safeguards:
    study: Study
    site: str
    folder: Path
    site_file_path: Path | None
    site_file: SiteFile | None
    simulated: bool
    endorser: Endorser | None

    def spend(self, request: Train, bench: Workbench) -> None:
        if noise := self.study.noise:
            rounds_left = max(self.study.rounds - request.round, 0) + 1
            self._budget(request).spend(round_charge(noise, bench), rounds_left)

    def spent(self, request: Request, tight: bool = False) -> dict[str, Any]:
        """As a reply states it."""
        own, fellow = self._budget(request).spent(tight) if self.study.noise else (None, None)
        return {"epsilon": own, "fellow_epsilon": fellow}

    def affordable_rounds(self, request: Request, bench: Workbench) -> int | None:
        """From `bench`'s round on. None if the budget lasts."""
        if not (noise := self.study.noise):
            return None
        wanted = self.study.rounds - bench.round + 1
        affordable = self._budget(request).affordable_rounds(round_charge(noise, bench), wanted)
        return None if affordable == wanted else affordable

    @property
    def hides_counts(self) -> bool:
        wishes = (self.study.privacy, self._policy.secure)
        return self.study.secure and any(wish and wish.hide_counts for wish in wishes)

    @cached_property
    def keyring(self) -> Keyring:
        """A rehearsal with site files uses their keys if they have any, and leaves nothing beside them."""
        if not self.study.secure:
            raise RunError("it was asked to mask a reply in a study without privacy.secure.")
        key = home = self.folder.with_name(f"{self.site}.key")
        if self.site_file and self.site_file_path:
            own = key_path(self.site_file_path, self.site_file)
            key = own if own.exists() or not self.simulated else home
        policy = self._policy.secure or SecurePolicy()
        return Keyring(self.study, self.site, self.folder, key, policy, self.endorser)

    @property
    def _policy(self) -> SitePolicy:
        return self.site_file.policy if self.site_file else SitePolicy()

    def _budget(self, request: Request) -> Budget:
        assert self.study.noise
        policy = self._policy.privacy
        if policy and policy.ledger:
            path = policy.ledger
        elif self.site_file_path and not self.simulated:
            path = self.site_file_path.with_suffix(".privacy.json")
        else:
            path = self.folder.with_name(f"{self.site}.privacy.json")
        budget = Budget(path, self.study.name, request.run_id, self.study.noise, policy)
        if request.state_id:
            budget.require_record()
        return budget
