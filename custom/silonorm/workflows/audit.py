"""A site attacks the update that it would send, on its own machine."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from silonorm.artifacts.folders import check_folder, claim
from silonorm.auditing.attack import Attack, attack
from silonorm.auditing.findings import Finding, Trial
from silonorm.auditing.inversion import Matcher
from silonorm.auditing.plan import choose_site, describe_weights, plan, prepare
from silonorm.auditing.report import write_audit
from silonorm.auditing.round import (
    PlayedRound,
    arranged,
    audited_round,
    noise_share,
    planned_positions,
    play_round,
    summed_sites,
    with_other_images,
)
from silonorm.auditing.similarity import pair
from silonorm.core.errors import ConfigError, RunError
from silonorm.core.progress import throttled
from silonorm.core.seeds import derive_seed
from silonorm.core.tensors import Tensors
from silonorm.federation.site.protection import round_charge
from silonorm.federation.site.resources import SiteResources
from silonorm.privacy.accounting import describe, epsilon
from silonorm.study import load_study

# The attack holds several copies of all of a round's images: about 1 GB each at this size.
MAX_VALUES = 1 << 28
MAX_IMAGES = 4096
# Where the true images explain an unprotected update worse than this, the attack is at a disadvantage.
INEXACT_DISTANCE = 0.02
STALLED_DISTANCE = 0.9


def audit(
    study: Path | str | None = None,
    *,
    out: Path | str | None = None,
    overrides: Iterable[str] = (),
    site: str | None = None,
    site_file: Path | str | None = None,
    weights: Path | str | None = None,
    compare: Iterable[Sequence[str]] | None = None,
    classes: Iterable[str] = (),
    iterations: int = 1000,
    restarts: int = 2,
    trials: int = 1,
    minutes: float = 10,
    grant_labels: bool = False,
    progress: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Audit a study file, as `silonorm audit` does. Returns audit.json's content, and its `folder`."""
    amounts = {"iterations": iterations, "restarts": restarts, "trials": trials, "minutes": minutes}
    if problems := [f"--{key} is {n:g}, but must be above 0." for key, n in amounts.items() if not n > 0]:
        raise ConfigError(problems)
    say = progress or (lambda line: None)
    examiner = _Examiner(iterations, restarts, trials, tuple(classes), grant_labels, say)
    own, start = load_study(study, overrides := list(overrides)), Path(weights) if weights else None
    name, described = choose_site(own, site, Path(site_file) if site_file else None)
    settings = plan(study, overrides, compare, described)
    folder = Path(out or Path("results") / f"{own.name}-audit").resolve()
    check_folder(folder, "audit")
    prepared = []
    for variant, finding in settings:
        try:
            prepared.append((finding, *prepare(variant, name, described, start)))
        except ConfigError:
            # A usual comparison may not suit this model, such as SiloBN where there is no BN.
            if compare is not None or not prepared:
                raise
    findings, first = [finding for finding, _, _ in prepared], prepared[0][1]
    sent = {name.partition("/")[2] for name in first.method.plan().update_layout(first.setup, 1)}
    if sent.isdisjoint(first.setup.roles.trainable):
        raise ConfigError(f"method {first.method.name} sends no weights, so there is no update to attack.")
    # This refuses classes that the site lacks, before anything is written.
    arranged(first, examiner.classes, 0)

    facts: dict[str, Any] = {"study": own.name, "site": name, "model": own.model.name}
    facts |= {"weights": describe_weights(own, start), "restarts": restarts, "trials": trials}
    facts |= {"labels_granted": grant_labels}
    deadline = time.monotonic() + 60 * minutes
    # The small rounds go first, and leave the large ones the time that they do not need.
    prepared.sort(key=lambda setting: _images_in_a_round(setting[1]))
    with claim(folder, False, say, "audit"), torch.random.fork_rng(devices=[]):
        for done, (finding, resources, tensors) in enumerate(prepared):
            seconds = (deadline - time.monotonic()) / (len(prepared) - done)
            say(f"Setting {done + 1} of {len(prepared)}: {finding.title}")
            examiner.examine(finding, resources, tensors, seconds)
            # Written after each setting, so that an interrupted audit keeps what it has.
            content = write_audit(folder, facts, findings)
    if not any(finding.trials for finding in findings):
        raise RunError(f"Nothing could be audited. {findings[0].not_audited_because}")
    return content | {"folder": str(folder)}


@dataclass(frozen=True)
class _Examiner:
    iterations: int
    restarts: int
    trials: int
    classes: tuple[str, ...]
    grant_labels: bool
    say: Callable[[str], None]

    def examine(self, finding: Finding, resources: SiteResources, weights: Tensors, seconds: float) -> None:
        """Fill in `finding`. One setting that cannot be trained or attacked does not stop the others."""
        study, data, count = resources.study, resources.data, _images_in_a_round(resources)
        finding.summed_sites = summed_sites(study)
        most = min(MAX_IMAGES, MAX_VALUES // math.prod(data.image_shape))
        if count > most:
            finding.not_audited_because = (
                f"A round has {count:,} images, and the audit takes {most:,} of this size."
            )
            return
        if study.noise:
            with resources.workbench(audited_round(study), share=noise_share(study)) as bench:
                charge = round_charge(study.noise, bench).times(study.rounds)
            spent, fellow = (
                epsilon([each], study.noise.delta) for each in (charge, charge.against_a_fellow_site())
            )
            finding.privacy = describe(study.noise, spent, fellow if study.shares_noise else None)
        deadline = time.monotonic() + seconds
        try:
            for number in range(self.trials):
                split = arranged(resources, self.classes, number)
                real = play_round(resources, split, weights)
                if not real.seen.change:
                    raise RunError("it sends no weights")
                control = play_round(resources, with_other_images(split, real.positions, data), weights)
                each = (deadline - time.monotonic()) / (self.trials - number) / (2 * self.restarts)
                seed = derive_seed(study.seed, "attack", number)
                found = self._attack("attack", real, [self.iterations] * self.restarts, max(each, 1e-3), seed)
                # The control gets the iterations that the attack had time for.
                baseline = self._attack("control", control, found.iterations, math.inf, seed)
                finding.notes = list(_notes(resources, real, found))
                finding.trials.append(_scored(real, found, baseline, data.classes))
                finding.steps, finding.batch_size = len(real.seen.rates), real.seen.batch_sizes[0]
                finding.statistics_sent, finding.not_audited_because = bool(real.seen.statistics), None
        except (ConfigError, RunError, ValueError, RuntimeError, MemoryError) as error:
            reason = (str(error) or type(error).__name__).splitlines()[0].rstrip(".")
            finding.not_audited_because = f"It could not be audited: {reason}."
            self.say(finding.not_audited_because)

    def _attack(self, what: str, played: PlayedRound, limits: list[int], seconds: float, seed: int) -> Attack:
        sometimes = throttled(self.say)

        def show(restart: int, iteration: int, distance: float) -> None:
            sometimes(
                f"  {what}, start {restart + 1} of {self.restarts}: iteration {iteration:,} of at most "
                f"{self.iterations:,}, distance {distance:.4f}"
            )

        return attack(played.seen, played.labels if self.grant_labels else None, limits, seconds, seed, show)


def _images_in_a_round(resources: SiteResources) -> int:
    return len(planned_positions(resources)) * summed_sites(resources.study)


def _scored(real: PlayedRound, found: Attack, baseline: Attack, classes: Sequence[str]) -> Trial:
    return Trial(
        originals=real.images,
        class_names=[classes[label] for label in real.labels],
        rebuilt=pair(real.images, found.images),
        control=pair(real.images, baseline.images),
        labels_right=(Counter(real.labels.tolist()) & Counter(found.labels.tolist())).total(),
        iterations=min(found.iterations),
        stalled=found.distance > STALLED_DISTANCE and not real.seen.protected,
    )


def _notes(resources: SiteResources, real: PlayedRound, found: Attack) -> Iterator[str]:
    setup, privacy = resources.setup, resources.study.noise
    if not privacy and (distance := Matcher(real.seen, real.labels).distance(real.images)) > INEXACT_DISTANCE:
        yield (
            "The attack only approximates this training (through Adam, dropout or rounding, say), so it "
            f"understates the risk: even the true images lie at a distance of {distance:.2f}."
        )
    if found.labels_guessed:
        yield "The labels could not be read off a linear classifier, so they were guessed."
    if real.unused:
        yield f"The site also sends values that this attack does not use: {', '.join(real.unused)}."
    if resources.method.plan().stays(setup) & set(setup.roles.trainable):
        yield "The attack knows the weights that stay at the site. A server does only in the first round."
    if privacy and privacy.is_dp_sgd:
        yield "The attack does not model the clipping of each gradient."
