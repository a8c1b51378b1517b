"""What a site reads as each image's target. There is one reader for each task."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from silonorm.data.check.problems import Findings
from silonorm.data.check.reading import ExportReader
from silonorm.data.check.samples import Located, Sample, find_samples
from silonorm.data.images.settings import ImageSettings
from silonorm.data.sheets import Sheet
from silonorm.data.site_file import SiteFile


@dataclass
class TargetReader:
    """One class for each image. The other tasks' readers override what differs."""

    site_file: SiteFile
    # The study's, until `samples` has settled them.
    classes: tuple[str, ...] | None
    findings: Findings

    def columns(self) -> tuple[list[str], list[str]]:
        """Those that the sheet must have, and those that it may."""
        return [self.site_file.columns.label], []

    def own_files(self, sheet: Sheet, names: Sequence[str]) -> Collection[str]:
        """Those among a site's files that hold targets, and are no images without a row."""
        return ()

    def samples(self, sheet: Sheet, located: list[Located]) -> list[Sample]:
        samples, self.classes = find_samples(self.site_file, sheet, located, self.classes, self.findings)
        return samples

    def completed(
        self, samples: list[Sample], entries: Mapping[str, Any], settled: ImageSettings, reader: ExportReader
    ) -> list[Sample]:
        """Those whose target fits their image, each with its index in `label_names` as its label."""
        return samples

    def shown(self, sample: Sample) -> Collection[int]:
        """The places of the classes that its image shows."""
        return [sample.label]

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.classes or ()

    def targets(self, samples: Sequence[Sample]) -> Any:
        """`dataset.Images` with a row for each sample, or None where the labels are the targets."""
        return None
