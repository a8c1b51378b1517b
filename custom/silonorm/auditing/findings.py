"""What an audit found, for each of the settings that it tried."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from silonorm.auditing.similarity import Pairing

# The gains over the control, in dB of PSNR or in SSIM, that earn each verdict. BN hides an image's
# brightness, so a reconstruction that anyone would recognise can have a poor PSNR and a good SSIM.
VERDICT_GAINS = {"rebuilt": (5.0, 0.3), "traces": (2.0, 0.15)}
# An attack that was cut shorter than this has not had a fair try.
FAIR_ITERATIONS = 100


@dataclass(frozen=True)
class Trial:
    originals: Tensor
    class_names: list[str]
    rebuilt: Pairing
    # The same attack on an update from other images, scored against these originals.
    control: Pairing
    # How many of the originals' labels the attack had right, in any order.
    labels_right: int
    # The fewest that any restart took.
    iterations: int
    # No images were found that explain the update, though it has no noise: the search failed.
    stalled: bool


@dataclass
class Finding:
    title: str
    overrides: list[str]
    method: str
    steps: int | None = None
    batch_size: int | None = None
    statistics_sent: bool = False
    # More than 1 for a secure sum.
    summed_sites: int = 1
    # As `accounting.describe` gives it, with ε for all of the study's rounds.
    privacy: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    not_audited_because: str | None = "The audit ended first."

    def scores(self, which: str, measure: str) -> Tensor:
        return torch.cat([getattr(getattr(trial, which), measure) for trial in self.trials])

    def figures(self) -> dict[str, Any]:
        """Numbers only, with nothing of any one image but the best score."""
        psnr, control = self.scores("rebuilt", "psnr"), self.scores("control", "psnr")
        return {
            "images": len(psnr),
            "psnr": float(psnr.mean()),
            "control_psnr": float(control.mean()),
            "gain": float(psnr.mean() - control.mean()),
            "best_gain": float(psnr.max() - control.max()),
            "ssim": float(self.scores("rebuilt", "ssim").mean()),
            "control_ssim": float(self.scores("control", "ssim").mean()),
            "labels_right": sum(trial.labels_right for trial in self.trials),
            "iterations": min(trial.iterations for trial in self.trials),
        }

    def verdict(self) -> str:
        if not self.trials:
            return "not audited"
        figures = self.figures()
        # One rebuilt image among many is still a patient's image.
        gain = max(figures["gain"], figures["best_gain"])
        for verdict, (psnr_gain, ssim_gain) in VERDICT_GAINS.items():
            if gain >= psnr_gain or figures["ssim"] - figures["control_ssim"] >= ssim_gain:
                return verdict
        if figures["iterations"] < FAIR_ITERATIONS:
            return "cut short"
        return "stalled" if all(trial.stalled for trial in self.trials) else "not rebuilt"

    def as_json(self) -> dict[str, Any]:
        described = {key: value for key, value in vars(self).items() if key != "trials"}
        return described | {"verdict": self.verdict(), "figures": self.figures() if self.trials else None}
