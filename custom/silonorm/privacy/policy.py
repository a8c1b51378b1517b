"""What a site allows a study to do. It is part of the site file, so the site has the last word."""

import re
from collections.abc import Sequence
from typing import Annotated, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from silonorm.core.settings import FilePath, Settings, listed
from silonorm.core.text import natural_order
from silonorm.privacy.settings import DEFAULT_DELTA, SMALLEST_COHORT, NoiseSettings, Unit

MIN_CELL = 5
USUAL_SUBGROUPS = ("age", "density", "vendor")


class PrivacyPolicy(Settings):
    """A site with this key joins only studies that add noise."""

    # The weakest that it accepts.
    unit: Unit = "image"
    min_noise_multiplier: float = Field(0, ge=0)
    # For all protected studies in the ledger together, at this δ.
    max_epsilon: float | None = Field(None, gt=0)
    delta: float = Field(DEFAULT_DELTA, gt=0, lt=1)
    # Site files that describe the same patients must name the same ledger.
    ledger: FilePath | None = None
    # Shared noise must withstand so many. None: all other sites, so the site adds the whole noise itself.
    colluders: int | None = Field(None, ge=0)

    def problems(self, offered: NoiseSettings | None, sharing_sites: int) -> list[str]:
        if offered is None or not offered.noise_multiplier:
            return [
                "its policy requires noise (policy.privacy), so the study needs privacy.noise_multiplier."
            ]
        problems = []
        if offered.noise_multiplier < self.min_noise_multiplier:
            problems.append(
                f"privacy.noise_multiplier is {offered.noise_multiplier:g}, and its policy requires "
                f"{self.min_noise_multiplier:g} or more (policy.privacy.min_noise_multiplier)."
            )
        if get_args(Unit).index(offered.unit) > get_args(Unit).index(self.unit):
            problems.append(f"its policy requires privacy.unit: {self.unit} (policy.privacy.unit).")
        feared = sharing_sites - 1 if self.colluders is None else min(self.colluders, sharing_sites - 1)
        if offered.colluders < feared:
            problems.append(
                f"the sites would share the noise, and its policy requires privacy.colluders: {feared} "
                "(policy.privacy.colluders)."
            )
        return problems


def _fingerprint(typed: str) -> str:
    digits = re.sub(r"^sha-?256|[\s:-]", "", typed.lower())
    if not re.fullmatch(r"[0-9a-f]{64}", digits):
        raise ValueError(
            "a fingerprint has 64 hexadecimal digits. Copy what `silonorm key` prints at that site."
        )
    return digits


class SecurePolicy(Settings):
    """A site with this key joins only studies with secure aggregation."""

    # The fewest sites, itself included, in any sum that it adds to.
    min_sites: int = Field(SMALLEST_COHORT, ge=SMALLEST_COHORT)
    hide_counts: bool = False
    # The fingerprints of the only keys that it masks with, by site. None: any that the engine vouches for.
    peers: dict[str, Annotated[str, AfterValidator(_fingerprint)]] | None = None
    key: FilePath | None = None

    def problems(self, is_secure: bool, own_name: str, sites: Sequence[str], cohort: int) -> list[str]:
        if not is_secure:
            return [
                "its policy requires secure aggregation (policy.secure), so the study needs privacy.secure."
            ]
        problems = []
        if cohort < self.min_sites:
            problems.append(
                f"a round has {cohort} sites, and its policy requires {self.min_sites} "
                "(policy.secure.min_sites)."
            )
        if self.peers is not None and (unknown := set(sites) - {own_name, *self.peers}):
            names = ", ".join(sorted(unknown, key=natural_order))
            problems.append(f"it has pinned no key for {names} (policy.secure.peers).")
        return problems


def _switch_or_keys(value: object) -> object:
    """An empty `secure:` asks for it too."""
    word = str(value).lower()
    return {} if word in ("true", "yes", "on", "none") else None if word in ("false", "no", "off") else value


def _subgroups(value: object) -> object:
    return USUAL_SUBGROUPS if value is None else listed(value)


class SitePolicy(Settings):
    # Outside code, named as `package.module:Name`, is imported only if it is listed under its key.
    # None allows any other name.
    datasets: tuple[str, ...] | None = None
    # None allows every method that sends nothing about single images.
    methods: tuple[str, ...] | None = None
    # None allows the built-in models.
    models: tuple[str, ...] | None = None
    losses: tuple[str, ...] | None = None
    augmentations: tuple[str, ...] | None = None
    # The values that an argument of outside code may take, or `any`. One that is not listed takes no path.
    arguments: dict[str, Annotated[tuple[str, ...], BeforeValidator(listed)]] = {}  # noqa: RUF012
    # The columns and tags by which figures may be broken down, or `any`.
    subgroups: Annotated[tuple[str, ...], BeforeValidator(_subgroups)] = USUAL_SUBGROUPS
    # The fewest patients behind a cell of the cohort's table, or behind a subgroup's name.
    min_cell: int = Field(MIN_CELL, ge=MIN_CELL)
    # None allows studies without noise.
    privacy: PrivacyPolicy | None = None
    secure: Annotated[SecurePolicy | None, BeforeValidator(_switch_or_keys)] = None
