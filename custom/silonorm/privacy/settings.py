"""The study's `privacy:` key."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from silonorm.core.settings import Settings

# What two data sets may differ in and still look alike. The strongest comes first.
Unit = Literal["site", "patient", "image"]

DEFAULT_DELTA = 1e-5
# Below this the accountant's series stop converging, and ε is beyond 10¹¹ anyway.
MIN_NOISE_MULTIPLIER = 1e-6
# Of two sites, each can work out the other's update from the model.
SMALLEST_COHORT = 3


class PrivacySettings(Settings):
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
        if self.hide_counts and not self.secure:
            raise ValueError("hide_counts needs `secure: true`.")
        # A stored study gives every key, and says outright that it has no noise.
        stated = set() if "noise_multiplier" in self.model_fields_set else self.model_fields_set
        of_noise = sorted({*self.model_dump(exclude_defaults=True), *stated} - {"secure", "hide_counts"})
        if self.noise_multiplier is None and of_noise:
            raise ValueError(f"noise_multiplier is required with {of_noise[0]}. 0 only clips.")
        if self.noise_multiplier is None and "secure" not in self.model_fields_set:
            raise ValueError("noise_multiplier is required, unless `secure: true` is given.")
        return self


class NoiseSettings(PrivacySettings):
    """Those that clip, and may add noise."""

    noise_multiplier: float
