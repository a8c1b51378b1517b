"""The study's `privacy:` key, and what a site's policy may demand of it."""

from typing import Literal

from pydantic import Field, field_validator

from silonorm.core.settings import FilePath, Settings

# What two data sets may differ in and still look alike: all that a site holds, or one of its images.
Unit = Literal["site", "image"]

DEFAULT_DELTA = 1e-5
# Below this the accountant's series stop converging, and ε is beyond 10¹¹ anyway.
MIN_NOISE_MULTIPLIER = 1e-6


class PrivacySettings(Settings):
    # site: clip and add noise to each round's update. image: DP-SGD, which does so to each image's gradient.
    unit: Unit = "site"
    # The noise's standard deviation over the sensitivity, as the accountant takes it. 0 only clips.
    noise_multiplier: float = Field(ge=0, le=1000)
    # The largest norm of a round's change in the weights, or of one image's gradient.
    clip: float = Field(1.0, gt=0, le=1e6)
    # The largest root-mean-square change of the BN statistics, relative to each channel's spread.
    statistics_clip: float = Field(0.25, gt=0, le=1e6)
    delta: float = Field(DEFAULT_DELTA, gt=0, lt=1)
    # A site stops before this run would take it further.
    max_epsilon: float | None = Field(None, gt=0)

    @field_validator("noise_multiplier")
    @classmethod
    def _none_or_measurable(cls, multiplier: float) -> float:
        if 0 < multiplier < MIN_NOISE_MULTIPLIER:
            raise ValueError(f"{multiplier:g} is too small to account for. Give 0, or 1e-6 or more.")
        return multiplier


class PrivacyPolicy(Settings):
    """A site with this key joins only studies that add noise."""

    # `site` refuses DP-SGD, which protects single images only.
    unit: Unit = "image"
    min_noise_multiplier: float = Field(0, ge=0)
    # For all protected studies in the ledger together, at this δ.
    max_epsilon: float | None = Field(None, gt=0)
    delta: float = Field(DEFAULT_DELTA, gt=0, lt=1)
    # Site files that describe the same patients must name the same ledger.
    ledger: FilePath | None = None

    def problems(self, offered: PrivacySettings | None) -> list[str]:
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
        if self.unit == "site" and offered.unit != "site":
            problems.append("its policy requires privacy.unit: site (policy.privacy.unit).")
        return problems
