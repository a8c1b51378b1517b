"""What a study asks for under `privacy:`, and what a site allows. The site has the last word."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from silonorm.core.files import natural_order
from silonorm.core.settings import FilePath, Settings, listed

# What two data sets may differ in and still look alike. The strongest comes first.
Unit = Literal["site", "patient", "image"]
UNITS = get_args(Unit)

DEFAULT_DELTA = 1e-5
# Below this the accountant's series stop converging, and ε is beyond 10¹¹ anyway.
MIN_NOISE_MULTIPLIER = 1e-6
# Of two sites, each can work out the other's update from the model.
SMALLEST_GROUP = 3
MIN_CELL = 5
USUAL_SUBGROUPS = ("age", "density", "vendor")


class PrivacySettings(Settings):
    """A study's `privacy:` key."""

    # The server gets masked updates, of which only the sum can be read.
    secure: bool = False
    # Validation and test counts too. A site's policy can demand that by itself.
    hide_counts: bool = False
    # The noise's standard deviation over the sensitivity, as the accountant takes it. 0 only clips.
    noise_multiplier: float | None = Field(None, ge=0, le=1000)
    # site: clip and add noise to each round's update. Otherwise DP-SGD, which clips each unit's gradient.
    unit: Unit = "patient"
    # The largest norm of a round's change in the weights, or of one unit's gradient.
    clip: float = Field(1.0, gt=0, le=1e6)
    # The largest root-mean-square change of the BN statistics, relative to each channel's spread.
    statistics_clip: float = Field(0.25, gt=0, le=1e6)
    delta: float = Field(DEFAULT_DELTA, gt=0, lt=1)
    # A site stops before this run would take it further.
    max_epsilon: float | None = Field(None, gt=0)
    # Where sites share the noise: ε holds even if so many tell the server theirs. With 1, it also holds
    # against any one site.
    colluders: int = Field(1, ge=0)

    @property
    def is_dp_sgd(self) -> bool:
        return self.unit != "site"

    @field_validator("noise_multiplier")
    @classmethod
    def _none_or_measurable(cls, multiplier: float | None) -> float | None:
        if multiplier and multiplier < MIN_NOISE_MULTIPLIER:
            raise ValueError(f"{multiplier:g} is too small to account for. Give 0, or 1e-6 or more.")
        return multiplier

    @model_validator(mode="after")
    def _protects_something(self) -> Self:
        # A stored study gives every key, and says outright that it has no noise.
        stated = set() if "noise_multiplier" in self.model_fields_set else self.model_fields_set
        of_noise = sorted({*self.model_dump(exclude_defaults=True), *stated} - {"secure", "hide_counts"})
        if self.noise_multiplier is None and of_noise:
            raise ValueError(f"noise_multiplier is required with {of_noise[0]}. 0 only clips.")
        return self


class NoiseSettings(PrivacySettings):
    """Those that clip, and may add noise."""

    noise_multiplier: float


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

    def problems(self, offered: NoiseSettings | None, sharing_sites: int) -> Iterator[str]:
        if offered is None or not offered.noise_multiplier:
            yield "its policy requires noise (policy.privacy), so the study needs privacy.noise_multiplier."
            return
        if (multiplier := offered.noise_multiplier) < self.min_noise_multiplier:
            wanted = f"{self.min_noise_multiplier:g} or more (policy.privacy.min_noise_multiplier)"
            yield f"privacy.noise_multiplier is {multiplier:g}, and its policy requires {wanted}."
        if UNITS.index(offered.unit) > UNITS.index(self.unit):
            yield f"its policy requires privacy.unit: {self.unit} (policy.privacy.unit)."
        feared = sharing_sites - 1 if self.colluders is None else min(self.colluders, sharing_sites - 1)
        if offered.colluders < feared:
            wanted = f"privacy.colluders: {feared} (policy.privacy.colluders)"
            yield f"the sites would share the noise, and its policy requires {wanted}."


def _fingerprint(typed: str) -> str:
    digits = re.sub(r"^sha-?256|[\s:-]", "", typed.lower())
    if not re.fullmatch(r"[0-9a-f]{64}", digits):
        remedy = "Copy what `silonorm key` prints at that site."
        raise ValueError(f"a fingerprint has 64 hexadecimal digits. {remedy}")
    return digits


class SecurePolicy(Settings):
    """A site with this key joins only studies with secure aggregation."""

    # The fewest sites, itself included, in any sum that it adds to.
    min_sites: int = Field(SMALLEST_GROUP, ge=SMALLEST_GROUP)
    hide_counts: bool = False
    # The fingerprints of the only keys that it masks with, by site. None: any that the engine vouches for.
    peers: dict[str, Annotated[str, AfterValidator(_fingerprint)]] | None = None
    key: FilePath | None = None

    def problems(self, in_a_sum: int, own_name: str, sites: Sequence[str]) -> Iterator[str]:
        """`in_a_sum` is how many updates the server would see only together, if no site is absent."""
        if in_a_sum == 1:
            yield "its policy requires secure aggregation (policy.secure), so the study needs privacy.secure."
            return
        if in_a_sum < (fewest := self.min_sites):
            yield f"a round has {in_a_sum} sites, and its policy requires {fewest} (policy.secure.min_sites)."
        if self.peers is not None and (unknown := set(sites) - {own_name, *self.peers}):
            names = ", ".join(sorted(unknown, key=natural_order))
            yield f"it has pinned no key for {names} (policy.secure.peers)."


def _switch_or_keys(value: object) -> object:
    """An empty `secure:` asks for it too."""
    word = str(value).lower()
    if word in ("true", "yes", "on", "none"):
        return {}
    return None if word in ("false", "no", "off") else value


def _subgroups(value: object) -> object:
    return USUAL_SUBGROUPS if value is None else listed(value)


class SitePolicy(Settings):
    """A site file's `policy:` key."""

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
