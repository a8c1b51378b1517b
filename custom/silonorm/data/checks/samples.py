"""Joins a site's label sheet to its files: one sample for each image that has a usable row."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

from silonorm.data.checks import problems
from silonorm.data.checks.class_names import fit_to_send
from silonorm.data.checks.joining import Located, fill_blanks
from silonorm.data.checks.labels import read_labels
from silonorm.data.checks.problems import Findings
from silonorm.data.images.names import patient_in_name, shown
from silonorm.data.sheets.label_sheet import Row, Sheet
from silonorm.data.site_file import Shares, SiteFile
from silonorm.data.spelling import fold, heading_key, is_blank, is_blank_id, label_key, without_leading_zeros
from silonorm.data.splits import SplitRecord, named_split, split_of


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    patient: str
    label: int
    split: str
    row: Row = field(compare=False)
    # Empty where they are not known.
    exam: str = ""
    side: str = ""
    # Where the sheet does not say the split, the shares that decide it. Until `splits_by_class`, the id does.
    shares: Shares | None = field(default=None, compare=False)


def find_samples(
    site_file: SiteFile,
    sheet: Sheet,
    located: list[Located],
    classes: tuple[str, ...] | None,
    findings: Findings,
) -> tuple[list[Sample], tuple[str, ...]]:
    """The samples in the order of their files' names, and the classes that their labels index."""
    columns = site_file.columns
    rows = {id(found.row): found.row for found in located}
    if site_file.blank.label:
        # A `-` or an `NA` that is listed has a meaning of its own.
        listed = set(
            map(label_key, chain(classes or (), site_file.ignore, *(site_file.classes or {}).values()))
        )
        unlisted = (row for row in rows.values() if label_key(row.cells[columns.label]) not in listed)
        fill_blanks(unlisted, columns.label, site_file.blank.label)
    labelling = read_labels(list(rows.values()), site_file, classes, findings)
    if len(labelling.classes) > problems.MAX_CLASSES:
        findings.add(problems.TOO_MANY_CLASSES, None, len(labelling.classes))
        return [], ()

    def label_of(row: Row) -> int | None:
        return labelling.index(row.cells[columns.label])

    ignored = (found for found in located if label_of(found.row) is None and len(found.files) == 1)
    unused = {found.files[0]: found.row for found in ignored if not is_blank(found.row.cells[columns.label])}
    samples = samples_of(site_file, sheet, located, label_of, findings, unused)
    is_listed = bool(classes or site_file.classes)
    _check_encoding(located, [s.row.cells[columns.label] for s in samples if is_listed], findings)
    if is_listed:
        return samples, labelling.classes

    # The sheet's own labels make the classes, so a row that is left out must not add one.
    fit = fit_to_send([(sample.patient, sample.row) for sample in samples], columns.label, findings)
    kept = {old: new for new, old in enumerate(i for i, name in enumerate(labelling.classes) if name in fit)}
    samples = [replace(sample, label=kept[sample.label]) for sample in samples if sample.label in kept]
    return samples, tuple(labelling.classes[old] for old in kept)


def samples_of(
    site_file: SiteFile,
    sheet: Sheet,
    located: list[Located],
    label_of: Callable[[Row], int | None],
    findings: Findings,
    unused: Mapping[str, Row] | None = None,
) -> list[Sample]:
    """Rows without a label are passed over. `unused` holds those that contradict their file's others."""
    by_file: dict[str, list[Sample]] = defaultdict(list)
    for found in located:
        row, wanted, files = found[:3]
        if (label := label_of(row)) is None:
            continue
        if not files:
            findings.add(found.fault, f"{shown(wanted) or 'no name'} ({row.place})")
        elif len(files) > 1:
            case = f"{shown(wanted)} ({row.place}) fits {files[0]} and {files[1]}"
            findings.add(problems.AMBIGUOUS_FILE, case)
        elif sample := _sample(site_file, found, label, findings):
            by_file[sample.name].append(sample)

    if site_file.columns.split is None and "split" in map(heading_key, sheet.headings):
        findings.add(problems.UNUSED_SPLIT, "'split'")
    _check_patients([sample for samples in by_file.values() for sample in samples], site_file, findings)
    agreed = (
        same[0] for name, same in sorted(by_file.items()) if _agree(same, (unused or {}).get(name), findings)
    )
    return _with_validation(list(agreed), site_file)


def _check_encoding(located: list[Located], matched_labels: list[str], findings: Findings) -> None:
    """A row's guessed encoding is proven where text outside ASCII matches a file's name or a listed class."""
    proven = {label for label in matched_labels if not label.isascii()}
    unproven = (
        row
        for row, wanted, files, *_ in located
        if proven.isdisjoint(row.doubtful) and (wanted.isascii() or not files)
    )
    for text in dict.fromkeys(text for row in unproven for text in row.doubtful):
        findings.add(problems.GUESSED_ENCODING, repr(text))


def _sample(site_file: SiteFile, found: Located, label: int, findings: Findings) -> Sample | None:
    columns, (row, wanted, [name], *_) = site_file.columns, found
    if found.patient is not None:
        patient = found.patient
    elif columns.patient is None:
        patient = fold(row.cells[columns.exam]) if columns.exam else name
    elif columns.patient in row.cells:
        patient = fold(row.cells[columns.patient])
    else:
        patient = patient_in_name(wanted, name)
    if is_blank_id(patient):
        findings.add_once(problems.NO_PATIENT, row.place)
        return None
    if columns.split is None:
        return Sample(name, patient, label, split_of(patient, site_file.shares), row, shares=site_file.shares)
    if split := named_split(row.cells[columns.split]):
        return Sample(name, patient, label, split, row)
    findings.add_once(problems.UNKNOWN_SPLIT, f"{row.cells[columns.split]!r} ({row.place})")
    return None


def _agree(same_file: list[Sample], unused: Row | None, findings: Findings) -> bool:
    """`unused` is a further row for this file whose label is ignored or unknown."""
    first, *repeats = same_file
    if unused or any(repeat != first for repeat in repeats):
        rows = [sample.row for sample in same_file[:4]] + ([unused] if unused else [])
        findings.add(problems.CONFLICTING_ROWS, f"{first.name} ({', '.join(row.place for row in rows)})")
        return False
    for repeat in repeats:
        case = f"{first.name} ({repeat.row.place} repeats {first.row.place})"
        findings.add_once(problems.DUPLICATE_ROW, case, repeat.row.place)
    return True


def _check_patients(samples: list[Sample], site_file: SiteFile, findings: Findings) -> None:
    splits: dict[str, dict[str, Row]] = defaultdict(dict)
    spellings: dict[str, set[str]] = defaultdict(set)
    for sample in samples:
        splits[sample.patient].setdefault(sample.split, sample.row)
        spellings[without_leading_zeros(sample.patient)].add(sample.patient)

    def typed(patient: str) -> str:
        return next(iter(splits[patient].values())).cells.get(site_file.columns.patient or "", patient)

    images = len({sample.name for sample in samples})
    if images > 1 and len(splits) == 1:
        findings.add(problems.ONE_PATIENT, repr(typed(samples[0].patient)), images)
        return
    if images > 1 and len(splits) >= images:
        findings.add(problems.UNGROUPED, None, images)
    for patient, rows in splits.items():
        if len(rows) > 1:
            places = ", ".join(f"{split} in {row.place}" for split, row in rows.items())
            findings.add(problems.LEAKED_PATIENT, f"{typed(patient)} ({places})")
    for ids in spellings.values():
        if len(ids) > 1:
            findings.add(problems.SIMILAR_PATIENTS, " and ".join(sorted(ids)))


def _with_validation(samples: list[Sample], site_file: SiteFile) -> list[Sample]:
    """A sheet that names only training and test patients gives some of the former."""
    if site_file.columns.split is None or any(sample.split == "validation" for sample in samples):
        return samples
    shares = Shares(validation=site_file.shares.validation, test=0)
    return [
        replace(sample, split=split_of(sample.patient, shares), shares=shares)
        if sample.split == "train"
        else sample
        for sample in samples
    ]


def splits_by_class(
    samples: list[Sample],
    shown: Callable[[Sample], Collection[int]],
    site_file: SiteFile,
    site_column: str | None,
    record: bool,
    findings: Findings,
) -> dict[str, str]:
    """Of the patients whose split the sheet leaves open. Each counts for the rarest class that she shows."""
    free = [sample for sample in samples if sample.shares]
    shares = free[0].shares if free else None
    if shares is None or shares.test == 1 or shares.test == shares.validation == 0:
        return {}
    classes: dict[str, set[tuple[str, int]]] = defaultdict(set)
    for sample in free:
        site = fold(sample.row.cells[site_column]) if site_column else ""
        classes[sample.patient].update((site, place) for place in shown(sample) or [-1])
    sizes = Counter(name for own in classes.values() for name in own)
    rarest = {patient: min(own, key=lambda name: (sizes[name], name)) for patient, own in classes.items()}
    book = SplitRecord(site_file)
    if book.path is None:
        findings.add(problems.UNRECORDED, None, len(rarest))
    return book.deal(rarest, shares, record)
