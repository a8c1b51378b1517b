"""A hospital's own data, checked and cached, in the form that training takes."""

import logging

import numpy as np

from silonorm.core.errors import DataError
from silonorm.core.progress import Say
from silonorm.data.cases import CaseSettings, TaskName
from silonorm.data.checks.inspection import Inspection, inspect_site, passed
from silonorm.data.checks.volume_reading import CachedVolumes
from silonorm.data.dataset import SiteData, Split
from silonorm.data.images.settings import ImageSettings
from silonorm.data.masks import Masks
from silonorm.data.sheets.tables import NAME_THE_ENCODING
from silonorm.data.site_file import SiteFile
from silonorm.data.spelling import fold
from silonorm.data.splits import SPLITS
from silonorm.data.volumes.patches import Patches


def load_site_data(
    site_file: SiteFile,
    images: ImageSettings,
    classes: tuple[str, ...] | None,
    progress: Say | None = None,
    cases: CaseSettings | None = None,
    task: TaskName = "classification",
    site_column: str | None = None,
) -> SiteData:
    """Raises `DataError` if the check finds an error. `classes` are the study's, in label order."""
    inspection = passed(inspect_site(site_file, images, classes, progress, site_column, cases, task))
    for problem in inspection.problems:
        if NAME_THE_ENCODING in (problem.remedy or ""):
            # The log may be forwarded, so it gets the count and none of the values.
            logging.getLogger(__name__).warning("The label sheet has %s. %s", problem.summary, problem.remedy)
    cached = inspection.images
    assert cached is not None
    if len(inspection.classes) < 2 and task != "multilabel":
        raise DataError(
            f"The label sheet has one class only, {inspection.classes[0]!r}. List all under `classes`.",
            "its label sheet has one class only, and the study lists no classes",
        )
    labels = np.array([sample.label for sample in inspection.samples], np.int64)
    _, patients = np.unique([sample.patient for sample in inspection.samples], return_inverse=True)
    patches = None
    if isinstance(cached, CachedVolumes):
        masks = inspection.targets if isinstance(inspection.targets, Masks) else None
        volumes = [entry.array for entry in cached.entries]
        patches = Patches(cached.shape[1:], cached.settled.spacing or (), volumes, masks)
    train, validation, test = (
        Split(cached, rows, labels[rows], patients[rows], inspection.catalogue, inspection.targets, patches)
        for rows in _rows(inspection).values()
    )
    return SiteData(
        train, validation, test, inspection.classes, cached.shape, cached.settled, inspection.label_names
    )


def sheet_column(
    site_file: SiteFile,
    images: ImageSettings,
    classes: tuple[str, ...] | None,
    column: str,
    task: TaskName = "classification",
    cases: CaseSettings | None = None,
) -> dict[str, np.ndarray]:
    """Another column's text, without its case, for the samples of `train`, `validation` and `test`."""
    inspection = passed(inspect_site(site_file, images, classes, None, column, cases, task))
    values = np.array([fold(sample.row.cells[column]) for sample in inspection.samples])
    return {split: values[rows] for split, rows in _rows(inspection).items()}


def _rows(inspection: Inspection) -> dict[str, np.ndarray]:
    splits = np.array([sample.split for sample in inspection.samples])
    return {split: np.flatnonzero(splits == split) for split in SPLITS}
