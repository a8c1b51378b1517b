"""Checks all of a site's data at once, and fills the cache on the way."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from silonorm.core.cores import available_cores
from silonorm.core.errors import DataError
from silonorm.core.files import StorageError
from silonorm.data.checks import problems
from silonorm.data.checks.doubts import doubts, left_out, special_view
from silonorm.data.checks.identities import with_own_files
from silonorm.data.checks.problems import Findings, Problem
from silonorm.data.checks.samples import Sample, find_samples, read_sheet
from silonorm.data.images.cache import CachedImages, Entry, ImageCache, Sighting
from silonorm.data.images.picture import ConstantImageError, ImageError
from silonorm.data.images.preprocessing import settle
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.store import ImageStore
from silonorm.data.site_file import SiteFile
from silonorm.data.splits import SPLITS

Progress = Callable[[int, int], None]
Result = TypeVar("Result")

# Each thread holds a full-size image several times over, about 400 MB for a large one.
_MAX_THREADS = 8
_CHUNK = 64


@dataclass(frozen=True)
class Inspection:
    problems: list[Problem]
    classes: tuple[str, ...] = ()
    # The usable images. Sample i is row i of `images`.
    samples: Sequence[Sample] = ()
    images: CachedImages | None = None

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    def counts(self, split: str | None = None) -> dict[str, int]:
        labels = Counter(sample.label for sample in self.samples if split in (None, sample.split))
        return {name: labels[index] for index, name in enumerate(self.classes)}

    def patients(self, split: str | None = None) -> int:
        return len({sample.patient for sample in self.samples if split in (None, sample.split)})

    def as_json(self, examples: int | None) -> dict[str, Any]:
        """`examples` is how many files or rows each message may name; None names all."""
        return {
            "ok": not self.errors,
            "images": len(self.samples),
            "patients": self.patients(),
            "classes": self.counts(),
            "problems": [
                {"severity": found.severity, "message": found.message(examples)} for found in self.problems
            ],
        }


def inspect_site(
    site_file: SiteFile,
    images: ImageSettings,
    classes: tuple[str, ...] | None = None,
    progress: Progress | None = None,
    extra_column: str | None = None,
) -> Inspection:
    """Never raises for a problem in the data. Each sample's row also holds `extra_column`."""
    fatal: list[Problem] = []
    own_folders = [folder for folder in (site_file.cache, site_file.output) if folder]
    store = _attempt(lambda: ImageStore(site_file.images, own_folders), fatal)
    sheet = _attempt(lambda: read_sheet(site_file, extra_column), fatal)
    if store is None or sheet is None:
        return Inspection(fatal)

    findings = Findings(site_file.skip_unusable)
    samples, classes = find_samples(site_file, sheet, store, classes, findings)
    cache = ImageCache(store, site_file.cache)
    sightings = _look(cache, [sample.name for sample in samples], site_file, findings)
    headers = {name: sighting.header for name, sighting in sightings.items()}
    samples = with_own_files([sample for sample in samples if sample.name in headers], headers, findings)
    settled = settle(images, list(headers.values()))
    entries = _fill(cache, {s.name: sightings[s.name] for s in samples}, settled, findings, progress)
    samples = _without_conflicting_copies([s for s in samples if s.name in entries], entries, findings)
    if samples:
        _check_coverage(samples, classes, site_file, findings)
    found = findings.problems()
    if all(problem.severity != "error" for problem in found) and all(s.split != "train" for s in samples):
        found.insert(0, Problem("error", "no usable image to train on", [], "Add some, or lower `shares`."))
    return Inspection(
        found, classes, samples, CachedImages(cache, [entries[s.name] for s in samples], settled)
    )


def passed(inspection: Inspection) -> Inspection:
    if errors := inspection.errors:
        raise DataError(
            "\n  - ".join(
                ["The site's data did not pass the check:", *(error.message() for error in errors)]
            ),
            f"its data did not pass the check ({'; '.join(error.summary for error in errors)}); "
            "`silonorm check` at the site names the causes",
        )
    return inspection


def _attempt(action: Callable[[], Result], fatal: list[Problem]) -> Result | None:
    try:
        return action()
    except StorageError:
        raise
    except DataError as error:
        fatal.append(Problem("error", error.shareable, [str(error)], None))
        return None


def _look(
    cache: ImageCache, names: list[str], site_file: SiteFile, findings: Findings
) -> dict[str, Sighting]:
    """The files that have a header and are of no kind that the site leaves out."""
    sightings = {}
    for name, sighting in _each(cache.look, names, findings):
        if sighting is None:
            continue
        if unwanted := [special for special in sighting.header.special if special in site_file.leave_out]:
            findings.add(left_out(unwanted[0]), name)
        else:
            sightings[name] = sighting
    return sightings


def _fill(
    cache: ImageCache,
    sightings: dict[str, Sighting],
    settled: ImageSettings,
    findings: Findings,
    progress: Progress | None,
) -> dict[str, Entry]:
    filled = _each(lambda name: cache.fill(sightings[name], settled), list(sightings), findings)
    entries = {}
    for done, (name, entry) in enumerate(filled, 1):
        if progress:
            progress(done, len(sightings))
        if entry is None:
            continue
        entries[name], header = entry, sightings[name].header
        for doubt in (*doubts(header, entry.flaws, settled), *map(special_view, header.special)):
            findings.add(doubt.kind, name)
        if header.is_mammogram and settled.kind == "plain":
            findings.add(problems.UNCROPPED, name)
    return entries


def _each(
    work: Callable[[str], Result], names: list[str], findings: Findings
) -> Iterator[tuple[str, Result | None]]:
    """In order, on several threads. Chunks keep the queue short, so that Ctrl-C ends it soon."""

    def attempt(name: str) -> Result | ImageError:
        try:
            return work(name)
        except ImageError as error:
            # A new error, as the old one's traceback would keep the file's pixels in memory.
            return type(error)(str(error))

    with ThreadPoolExecutor(min(available_cores(), _MAX_THREADS)) as pool:
        for chunk in (names[start : start + _CHUNK] for start in range(0, len(names), _CHUNK)):
            for name, result in zip(chunk, pool.map(attempt, chunk), strict=True):
                if isinstance(result, ImageError):
                    constant = isinstance(result, ConstantImageError)
                    findings.add(problems.CONSTANT if constant else problems.UNREADABLE, f"{name}: {result}")
                yield name, None if isinstance(result, ImageError) else result


def _without_conflicting_copies(
    samples: list[Sample], entries: dict[str, Entry], findings: Findings
) -> list[Sample]:
    by_pixels: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        by_pixels[entries[sample.name].stored_digest].append(sample)
    dropped: set[str] = set()
    for copies in by_pixels.values():
        if len(copies) == 1:
            continue
        names = " = ".join(copy.name for copy in copies[:4]) + (" = …" if len(copies) > 4 else "")
        if len({(copy.split, copy.label) for copy in copies}) > 1:
            findings.add(problems.CONFLICTING_PIXELS, names)
            dropped.update(copy.name for copy in copies)
        else:
            findings.add(problems.DUPLICATE_PIXELS, names)
    return [sample for sample in samples if sample.name not in dropped]


def _check_coverage(
    samples: list[Sample], classes: tuple[str, ...], site_file: SiteFile, findings: Findings
) -> None:
    if len(classes) == 1:
        findings.add(problems.ONE_CLASS, repr(classes[0]))
    present = {(sample.split, sample.label) for sample in samples}
    filled = [split for split in SPLITS if any(split == other for other, _ in present)]
    for index, name in enumerate(classes):
        lacking = [split for split in filled if (split, index) not in present]
        if lacking:
            where = "" if lacking == filled else f" in {' or '.join(lacking)}"
            findings.add(problems.MISSING_CLASS, f"no image{where} is {name!r}")
    for split in ("validation", "test"):
        if split not in filled and getattr(site_file.shares, split) > 0:
            findings.add(problems.EMPTY_SPLIT, split)
