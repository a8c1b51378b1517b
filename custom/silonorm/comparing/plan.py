"""The design of a comparison: its arms and runs, each checked before any starts, and their search."""

import hashlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from silonorm.comparing.statistics import Tried, merits
from silonorm.core.errors import ConfigError
from silonorm.core.settings import nearest_name, read_yaml
from silonorm.data.check.inspection import load_site_data
from silonorm.data.simulation import simulate_sites
from silonorm.data.site_file import read_site_file
from silonorm.data.sources import load_data_set
from silonorm.data.splits import SPLITS
from silonorm.results.comparison import Arm, Outcome
from silonorm.study import ChangedStudy, ResolvedStudy, load_study, resumed
from silonorm.study.file import stored_study
from silonorm.study.preflight import check_study, find_site_file
from silonorm.study.schema import DEFAULT_METHOD

MAX_RUNS = 2000
_NAME = re.compile(r"\w[\w+-]{0,39}")
_ASSIGNMENT = re.compile(r"(?:(?P<name>[^:=]+):)?(?P<key>[^:=]+)=(?P<value>.*)", re.DOTALL)
# Between two messages of a site that trains alone, so that a round stays well within its timeout.
_MOST_STEPS = 50
# Their defaults differ between releases. A row that is added later must be like the stored ones in these.
_OF_ALL_ROWS = (
    "evaluation.select_by",
    "evaluation.split",
    "evaluation.special_views",
    "images.version",
    "local.clip",
)


class PlannedRun(NamedTuple):
    arm: Arm
    study: ResolvedStudy

    @property
    def folder(self) -> str:
        """Relative to the comparison's folder. A digest keeps labels apart that would be spelled alike."""
        label = self.arm.label.replace(" ", ",")
        safe = re.sub(r"[^a-z0-9_.,=+-]", "_", label.lower())[:100]
        if safe != label:
            safe += "-" + hashlib.sha256(label.encode()).hexdigest()[:8]
        return f"runs/{safe}/seed-{self.study.seed}"


class Candidate(NamedTuple):
    """An arm's place in a search. Without `--tune-from`, each arm is a search of its own."""

    arm: Arm
    # The arms of one search differ only in the keys that have a start.
    search: tuple[str, ...]
    # For each such key, how far along its list of values the arm lies from the start.
    steps: tuple[int, ...]

    def is_next_to(self, steps: Sequence[int]) -> bool:
        return all(abs(ours - theirs) <= 1 for ours, theirs in zip(self.steps, steps, strict=True))


@dataclass(frozen=True)
class Design:
    name: str
    baseline: str
    seeds: list[int]
    # The seeds on which tuned values are tried. The others run only each method's best.
    tuning_seeds: list[int]
    candidates: list[Candidate]
    # Seed by seed, so that a comparison stopped early has whole seeds to show.
    runs: list[PlannedRun]

    @property
    def arms(self) -> list[Arm]:
        return [each.arm for each in self.candidates]

    @property
    def metric(self) -> str:
        return self.runs[0].study.evaluation.select_by

    def arms_to_try(self, outcomes: Callable[[Arm], list[Outcome]]) -> list[Tried]:
        """Each start and its neighbours, and then those of the best, as far as the results are in."""
        searches = defaultdict(list)
        reached: dict[str, list[Outcome]] = {}
        for candidate in self.candidates:
            searches[candidate.search].append(candidate)
        for untried in searches.values():
            tried: list[Candidate] = []
            best = [(0,) * len(untried[0].steps)]
            while near := [each for each in untried if any(map(each.is_next_to, best))]:
                tried, untried = tried + near, [each for each in untried if each not in near]
                reached |= {each.arm.label: outcomes(each.arm) for each in near}
                rivals = [reached[each.arm.label] for each in tried]
                if any(run.status == "pending" for runs in rivals for run in runs):
                    break
                scores = merits(rivals, self.metric)
                best = [each.steps for each, score in zip(tried, scores, strict=True) if score == max(scores)]
        return [(arm, reached[arm.label]) for arm in self.arms if arm.label in reached]

    def as_stored(self, folder: Path) -> Self:
        """Each row goes on with the values that it stored, in its further seeds too."""
        paths = {run.folder: folder / run.folder / "study.yaml" for run in self.runs}
        stored = {name: load_study(path) for name, path in paths.items() if path.exists()}
        by_row = {
            run.arm.label: _resumed(run, stored[run.folder]) for run in self.runs if run.folder in stored
        }

        def study(run: PlannedRun) -> ResolvedStudy:
            if sibling := stored.get(run.folder) or by_row.get(run.arm.label):
                return _resumed(run, sibling.model_copy(update={"seed": run.study.seed}))
            return _like_the_others(run.study, [*by_row.values()])

        return replace(self, runs=[PlannedRun(run.arm, study(run)) for run in self.runs])


def plan_comparison(
    study_path: Path,
    methods: Sequence[str] = (),
    seeds: int = 3,
    overrides: Sequence[str] = (),
    sweeps: Sequence[str] = (),
    tunes: Sequence[str] = (),
    tune_from: Sequence[str] = (),
    tune_seeds: int | None = None,
    baseline: str | None = None,
) -> Design:
    """`methods` holds METHOD or NAME=METHOD. Each setting is KEY=VALUE, or NAME:KEY=VALUE for one of them."""
    if seeds < 1:
        raise ConfigError(f"--seeds is {seeds}, but it should be at least 1.")
    if tune_seeds is not None and not tunes:
        raise ConfigError("--tune-seeds goes with --tune.")
    if tune_seeds is not None and not 1 <= tune_seeds <= seeds:
        raise ConfigError(
            f"--tune-seeds is {tune_seeds}, but it should be from 1 to --seeds, which is {seeds}."
        )
    is_real = bool(read_yaml(study_path).get("sites")) or any(each.startswith("sites=") for each in overrides)
    yardstick = "local_only" if is_real else "centralized"
    if not methods:
        own = load_study(study_path).method.name
        methods = [own, yardstick] if is_real and own != yardstick else [own]
    entries = _entries(methods)
    baseline = baseline or (yardstick if yardstick in entries else next(iter(entries)))
    if baseline not in entries:
        raise ConfigError(f"--baseline {baseline!r} is not compared. {nearest_name(baseline, list(entries))}")

    candidates: list[Candidate] = []
    flags = {"--set": overrides, "--sweep": sweeps, "--tune": tunes, "--tune-from": tune_from}
    for name, method in entries.items():
        given = {flag: _assignments(flag, texts, name, list(entries)) for flag, texts in flags.items()}
        candidates += _candidates(name, method, given, MAX_RUNS // seeds - len(candidates))
    arms = [each.arm for each in candidates]
    studies = _check(study_path, arms, is_real)
    values = [studies[0].seed + each for each in range(seeds)]
    rows = list(zip(arms, studies, strict=True))
    runs = [PlannedRun(arm, _for_seed(study, arm, seed)) for seed in values for arm, study in rows]
    return Design(study_path.stem, baseline, values, values[:tune_seeds], candidates, runs)


def _for_seed(study: ResolvedStudy, arm: Arm, seed: int) -> ResolvedStudy:
    if study.simulate:
        # With one thread a run, the results do not depend on the number of workers.
        compute = study.compute.model_copy(update={"threads": study.compute.threads or 1})
        return study.model_copy(update={"seed": seed, "compute": compute})
    # A real site keeps each study's model in a folder of the study's name.
    name = f"{study.name}-{arm.label}-seed-{seed}"
    if not re.fullmatch(r"[\w-]{,63}", name, re.ASCII):
        plain = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
        name = f"{plain[:54]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return study.model_copy(update={"seed": seed, "name": name})


def _entries(methods: Sequence[str]) -> dict[str, str]:
    entries: dict[str, str] = {}
    for entry in methods:
        name, _, method = (part.strip() for part in entry.partition("="))
        if not _NAME.fullmatch(name):
            raise ConfigError(
                f"--methods holds {entry!r}. Give METHOD or NAME=METHOD, where a name is up to 40 letters, "
                "digits, '_', '-' or '+'."
            )
        if name in entries:
            raise ConfigError(f"--methods holds {name!r} twice. Name a variant as NAME={method or name}.")
        entries[name] = method or name
    return entries


def _candidates(name: str, method: str, given: dict[str, dict[str, str]], room: int) -> list[Candidate]:
    """From what each flag gives to one method, which may have at most `room` arms."""
    swept, tuned = (_choices(flag, given[flag]) for flag in ("--sweep", "--tune"))
    starts = given["--tune-from"]
    if both := swept.keys() & tuned.keys():
        raise ConfigError(f"{min(both)} is given to both --sweep and --tune. Keep one.")
    for key, start in starts.items():
        if start not in tuned.get(key, ()):
            raise ConfigError(
                f"--tune-from {key}={start}: that is not among the values that --tune gives {name}."
            )
    if math.prod(map(len, (swept | tuned).values())) > room:
        raise ConfigError(f"That is more than the limit of {MAX_RUNS:,} runs. Give fewer seeds or values.")
    fixed = {key: value for key, value in given["--set"].items() if key not in swept | tuned}
    candidates = []
    for setting, choice in itertools.product(_combinations(swept), _combinations(tuned)):
        arm = Arm(name=name, method=method, fixed=fixed, swept=setting, tuned=choice)
        others = (value for key, value in (setting | choice).items() if key not in starts)
        steps = tuple(
            tuned[key].index(choice[key]) - tuned[key].index(start) for key, start in starts.items()
        )
        candidates.append(Candidate(arm, (name, *others), steps))
    return candidates


def _assignments(flag: str, given: Sequence[str], name: str, names: list[str]) -> dict[str, str]:
    """The settings that apply to `name`. Its own win over those for all."""
    for_all: dict[str, str] = {}
    own: dict[str, str] = {}
    for text in given:
        match = _ASSIGNMENT.fullmatch(text)
        if match is None:
            raise ConfigError(f"{flag} {text!r} should be KEY=VALUE, or NAME:KEY=VALUE for one method.")
        owner, key = (match["name"] or "").strip(), match["key"].strip()
        if owner and owner not in names:
            raise ConfigError(f"{flag} {text!r}: {owner!r} is not compared. {nearest_name(owner, names)}")
        if key in ("method", "method.name"):
            raise ConfigError(f"{flag} cannot change {key}. Use --methods, and method.KEY for its settings.")
        if key in ("seed", "task", "evaluation.select_by") and (owner or flag != "--set"):
            raise ConfigError(f"{key} must be the same in every row. Give it as --set {key}=VALUE.")
        if owner in ("", name):
            target = own if owner else for_all
            if key in target and flag in ("--sweep", "--tune"):
                raise ConfigError(f"{flag} is given {key} twice. List its values once, as {key}=A,B.")
            target[key] = match["value"].strip()
    return for_all | own


def _choices(flag: str, given: dict[str, str]) -> dict[str, list[str]]:
    """Each key's values, split at the commas that are outside brackets, so that a value may be a list."""
    choices = {}
    for key, text in given.items():
        values, depth = [""], 0
        for character in text:
            depth += (character in "[{") - (character in "]}")
            if character == "," and depth == 0:
                values.append("")
            else:
                values[-1] += character
        choices[key] = values = [value.strip() for value in values]
        if "" in values or len(set(values)) < len(values):
            raise ConfigError(f"{flag} {key}={text} has an empty or repeated value. Give KEY=A,B,...")
    return choices


def _combinations(values: dict[str, list[str]]) -> list[dict[str, str]]:
    return [dict(zip(values, choice, strict=True)) for choice in itertools.product(*values.values())]


def _check(study_path: Path, arms: list[Arm], is_real: bool) -> list[ResolvedStudy]:
    studies: list[ResolvedStudy] = []
    problems: dict[str, list[str]] = {}
    for arm in arms:
        settings, like = _overrides(arm.fixed | arm.swept | arm.tuned), _leader(study_path, arm, arms)
        try:
            if is_real and arm.role == "alone":
                check_study(study := alone(load_study(study_path, settings, like=like)))
            else:
                overrides = [f"method.name={arm.method}", *settings]
                study = load_study(study_path, overrides, check=check_study, like=like)
            if arm.tuned and not study.evaluation.every:
                raise ConfigError("--tune chooses on validation data, so evaluation.every cannot be 0.")
            studies.append(study)
        except ConfigError as error:
            for problem in error.problems:
                problems.setdefault(problem, []).append(arm.label)
    if problems:
        raise ConfigError(_blame(problem, labels, len(arms)) for problem, labels in problems.items())
    return studies


def _overrides(settings: dict[str, str]) -> list[str]:
    return ["=".join(each) for each in settings.items()]


def _leader(study_path: Path, baseline: Arm, arms: list[Arm]) -> ResolvedStudy | None:
    """The study that this arm is a baseline of: that of the file's own method, or else of the first."""
    rivals = [arm for arm in arms if not arm.role]
    if not baseline.role or not rivals:
        return None
    method = read_yaml(study_path).get("method") or DEFAULT_METHOD
    own = method.get("name", DEFAULT_METHOD) if isinstance(method, dict) else method
    leader = min(rivals, key=lambda arm: (arm.method != own, arm.name != own))
    varied = leader.swept | leader.tuned
    in_common = {key: value for key, value in (baseline.swept | baseline.tuned).items() if key in varied}
    # The leader's own row reports what is wrong with it.
    with suppress(ConfigError):
        return load_study(study_path, [f"method.name={leader.method}", *_overrides(leader.fixed | in_common)])
    return None


def _blame(problem: str, labels: list[str], arms: int) -> str:
    if len(labels) == arms:
        return problem
    hint = " NAME:KEY=VALUE gives a setting to one method." if "unknown key 'method." in problem else ""
    return f"For {labels[0]}{f' and {len(labels) - 1} more' if labels[1:] else ''}: {problem}{hint}"


def alone(study: ResolvedStudy) -> ResolvedStudy:
    """A real study as each site would run it without the others, so that only joining makes a difference."""
    plan, content = study.loaded_method.plan(), study.model_dump()
    content |= {"sites": study.training_sites, "test_sites": (), "compression": None}
    content["method"] = {"name": "local_only", "one_optimizer": plan.one_optimizer}
    if not plan.one_optimizer:
        content["server"] = {}
    if plan.one_step:
        # Nothing is exchanged, so the steps can go in fewer rounds.
        common = math.gcd(study.rounds, study.local.warmup_rounds, study.evaluation.every)
        steps = max(each for each in range(1, _MOST_STEPS + 1) if common % each == 0)
        content["rounds"] //= steps
        content["local"] |= {"steps": steps, "warmup_rounds": study.local.warmup_rounds // steps}
        content["evaluation"]["every"] //= steps
    return stored_study(content, "the sites' own study").stating(study.stated)


def _resumed(run: PlannedRun, stored: ResolvedStudy) -> ResolvedStudy:
    try:
        study = resumed(run.study, stored)
        if study.rounds != stored.rounds:
            raise ChangedStudy({"rounds": (stored.rounds, study.rounds)})
    except ChangedStudy as error:
        raise ConfigError(
            f"Cannot resume: {run.arm.label} was run with {key} = {before}, and now has {now}. "
            "Restore it, give the changed method a new name, or leave out --resume."
            for key, (before, now) in sorted(error.differences.items())
        ) from error
    return study


def _like_the_others(study: ResolvedStudy, others: list[ResolvedStudy]) -> ResolvedStudy:
    for path in _OF_ALL_ROWS:
        section, key = path.split(".")
        source = next((other for other in others if path not in other.stated), None)
        if source and path not in study.stated:
            values = getattr(study, section).model_copy(update={key: getattr(getattr(source, section), key)})
            study = study.model_copy(update={section: values})
    return study


class Inputs:
    """Digests of what studies read from files, so that runs on other data are never set side by side.

    A digest depends on no path and no seed. Each data set is read once.
    """

    def __init__(self, site_configs: Path | None = None, remote: bool = False) -> None:
        """`remote` sites' data cannot be read from here."""
        self._site_configs, self._remote = site_configs, remote
        self._known: dict[str, str] = {}

    def digest(self, study: ResolvedStudy) -> str:
        where = (study.simulate.data, study.simulate.partition) if study.simulate else (study.site_names,)
        read_as = (study.task, study.images, study.classes, study.model.pretrained)
        source = repr((*where, *read_as, study.evaluation.split, study.evaluation.special_views))
        if source not in self._known:
            parts = _simulated(study) if study.simulate else self._of_sites(study)
            if isinstance(study.model.pretrained, Path):
                with study.model.pretrained.open("rb") as file:
                    parts.append(hashlib.file_digest(file, "sha256").hexdigest())
            self._known[source] = hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
        return self._known[source]

    def _of_sites(self, study: ResolvedStudy) -> list[object]:
        parts: list[object] = []
        for site in study.site_names if study.has_label_sheets and not self._remote else ():
            site_file = read_site_file(find_site_file(site, self._site_configs))
            data = load_site_data(site_file, study.data_spec(site))
            parts += [getattr(data, name).digest() for name in SPLITS]
        return parts


def _simulated(study: ResolvedStudy) -> list[object]:
    assert study.simulate
    data = load_data_set(study.simulate.data, study.data_spec())
    parts: list[object] = [data.classes, *(getattr(data, name).digest() for name in SPLITS)]
    parts += [getattr(data, name).labels.tolist() + getattr(data, name).patients.tolist() for name in SPLITS]
    if study.simulate.partition.kind == "column":
        # Only here do the files decide who holds what.
        sites = simulate_sites(study.simulate, study.data_spec(), study.seed).sites.values()
        parts += [getattr(site, name).rows.tolist() for site in sites for name in SPLITS]
    return parts
