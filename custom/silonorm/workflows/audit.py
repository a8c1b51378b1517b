"""A site attacks the update that it would send, on its own machine."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from silonorm.artifacts.folders import check_folder, claim
from silonorm.auditing.attack import attack
from silonorm.auditing.findings import Finding, Trial
from silonorm.auditing.inversion import Matcher
from silonorm.auditing.plan import choose_site, describe_weights, plan, prepare
from silonorm.auditing.report import write_audit
from silonorm.auditing.round import PlayedRound, arranged, audited_round, play_round, with_other_images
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


@dataclass(frozen=True)
class _Effort:
    iterations: int
    restarts: int
    trials: int
    classes: tuple[str, ...]
    grant_labels: bool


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
    effort = _Effort(iterations, restarts, trials, tuple(classes), grant_labels)
    own, start = load_study(study, overrides := list(overrides)), Path(weights) if weights else None
    name, described = choose_site(own, site, Path(site_file) if site_file else None)
    settings = plan(Path(study) if study else None, overrides, compare, described)
    folder = Path(out or Path("results") / f"{own.name}-audit").resolve()
    check_folder(folder, "audit")
    prepared = []
    for setting in list(settings):
        try:
            prepared.append(prepare(setting.study, name, described, start))
        except ConfigError:
            if compare is not None or not prepared:
                raise
            # A usual comparison that does not suit this model, such as SiloBN where there is no BN.
            settings.remove(setting)
    _check_first(prepared[0][0], effort)

    facts: dict[str, Any] = {"study": own.name, "site": name, "model": own.model.name}
    facts |= {"weights": describe_weights(own, start), "restarts": restarts, "trials": trials}
    facts |= {"labels_granted": grant_labels}
    unfinished = partial(Finding, not_audited_because="The audit ended first.")
    findings = [unfinished(each.title, each.overrides, each.study.method.name) for each in settings]
    deadline = time.monotonic() + 60 * minutes
    # The small rounds go first, and leave the large ones the time that they do not need.
    order = sorted(range(len(settings)), key=lambda place: _images_in_round(prepared[place][0]))
    with claim(folder, False, say, "audit"), torch.random.fork_rng(devices=[]):
        for done, place in enumerate(order):
            seconds = (deadline - time.monotonic()) / (len(order) - done)
            say(f"Setting {done + 1} of {len(order)}: {findings[place].title}")
            _examine(findings[place], *prepared[place], effort, seconds, say)
            # Written after each setting, so that an interrupted audit keeps what it has.
            content = write_audit(folder, facts, findings)
    if not any(finding.trials for finding in findings):
        raise RunError(f"Nothing could be audited. {findings[0].not_audited_because}")
    return content | {"folder": str(folder)}


def _check_first(resources: SiteResources, effort: _Effort) -> None:
    method, setup = resources.method, resources.setup
    if not set(method.plan().shared(setup)) & set(setup.roles.trainable):
        raise ConfigError(f"method {method.name} sends no weights, so there is no update to attack.")
    arranged(resources, effort.classes, 0)


def _images_in_round(resources: SiteResources) -> int:
    with resources.workbench(audited_round(resources.study)) as bench:
        return sum(map(len, bench.planned_batches()))


def _examine(
    finding: Finding,
    resources: SiteResources,
    weights: Tensors,
    effort: _Effort,
    seconds: float,
    say: Callable[[str], None],
) -> None:
    """Fill in `finding`. One setting that cannot be trained or attacked does not stop the others."""
    study, count = resources.study, _images_in_round(resources)
    most = min(MAX_IMAGES, MAX_VALUES // math.prod(resources.data.image_shape))
    if count > most:
        finding.not_audited_because = (
            f"A round has {count:,} images, and the audit takes {most:,} of this size."
        )
        return
    if study.privacy:
        with resources.workbench(audited_round(study)) as bench:
            charge = round_charge(study.privacy, bench).times(study.rounds)
        finding.privacy = describe(study.privacy, epsilon([charge], study.privacy.delta))
    deadline = time.monotonic() + seconds
    try:
        for number in range(effort.trials):
            split = arranged(resources, effort.classes, number)
            real = play_round(resources, split, weights)
            if not real.seen.change:
                raise RunError("it sends no weights")
            control = play_round(resources, with_other_images(split, real.positions, resources.data), weights)
            each = (deadline - time.monotonic()) / (effort.trials - number) / (2 * effort.restarts)
            seed = derive_seed(study.seed, "attack", number)
            trial, notes = _trial(real, control, resources.data.classes, effort, max(each, 1e-3), seed, say)
            finding.trials.append(trial)
            finding.steps, finding.batch_size = len(real.seen.batch_sizes), real.seen.batch_sizes[0]
            finding.statistics_sent, finding.not_audited_because = bool(real.seen.statistics), None
            finding.notes = notes + _method_notes(resources)
    except (ConfigError, RunError, ValueError, RuntimeError, MemoryError) as error:
        reason = (str(error) or type(error).__name__).splitlines()[0].rstrip(".")
        finding.not_audited_because = f"It could not be audited: {reason}."
        say(finding.not_audited_because)


def _trial(
    real: PlayedRound,
    control: PlayedRound,
    classes: tuple[str, ...],
    effort: _Effort,
    seconds_each: float,
    seed: int,
    say: Callable[[str], None],
) -> tuple[Trial, list[str]]:
    sometimes = throttled(say)

    def show(what: str, restart: int, iteration: int, distance: float) -> None:
        sometimes(
            f"  {what}, start {restart + 1} of {effort.restarts}: iteration {iteration:,} of at most "
            f"{effort.iterations:,}, distance {distance:.4f}"
        )

    found = attack(
        real.seen,
        [effort.iterations] * effort.restarts,
        seed=seed,
        seconds_each=seconds_each,
        granted_labels=real.labels if effort.grant_labels else None,
        progress=partial(show, "attack"),
    )
    # The control gets the iterations that the attack had time for.
    baseline = attack(
        control.seen,
        found.iterations,
        seed=seed,
        granted_labels=control.labels if effort.grant_labels else None,
        progress=partial(show, "control"),
    )
    true_distance = None
    if len(real.images) == sum(real.seen.batch_sizes):
        device = found.best.images.device
        true_distance = Matcher(real.seen, real.labels.to(device)).distance(real.images.to(found.best.images))
    trial = Trial(
        originals=real.images,
        class_names=[classes[label] for label in real.labels],
        rebuilt=pair(real.images, found.best.images.cpu()),
        control=pair(real.images, baseline.best.images.cpu()),
        labels_right=(Counter(real.labels.tolist()) & Counter(found.labels.tolist())).total(),
        iterations=min(found.iterations),
        stalled=found.best.distance > STALLED_DISTANCE and not real.seen.protected,
    )
    notes = []
    if true_distance and true_distance > INEXACT_DISTANCE and not real.seen.protected:
        notes.append(
            "The attack only approximates this training (through Adam, dropout or rounding, say), so it "
            f"understates the risk: even the true images lie at a distance of {true_distance:.2f}."
        )
    if not found.labels_recovered and not effort.grant_labels:
        notes.append("The labels could not be read off a linear classifier, so they were guessed.")
    if real.unused:
        notes.append(f"The site also sends values that this attack does not use: {', '.join(real.unused)}.")
    return trial, notes


def _method_notes(resources: SiteResources) -> list[str]:
    study, setup, notes = resources.study, resources.setup, []
    if resources.method.plan().stays(setup) & set(setup.roles.trainable):
        notes.append(
            "The attack knows the weights that stay at the site. A server does only in the first round."
        )
    if study.privacy and study.privacy.unit == "image":
        notes.append("The attack does not model the clipping of each image's gradient.")
    return notes
