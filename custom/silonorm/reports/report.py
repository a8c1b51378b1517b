"""report.html: one file that opens offline, for a run, a comparison or a cohort."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from silonorm.core.errors import ConfigError
from silonorm.core.files import StorageError, read_json, write_text
from silonorm.reports import cohort, comparison
from silonorm.reports.comparison_page import comparison_page
from silonorm.reports.published import published_run
from silonorm.reports.run_page import run_page
from silonorm.version import VERSION

if TYPE_CHECKING:
    from jinja2 import Environment


def write_report(folder: Path) -> Path:
    """Write the report of the run, comparison or cohort in `folder`, and return its path."""
    try:
        if (folder / comparison.FILE_NAME).is_file():
            content = read_json(folder / comparison.FILE_NAME, comparison.FORMAT)
            page = _templates().get_template("comparison.html").render(comparison_page(folder, content))
        elif (folder / cohort.FILE_NAME).is_file():
            content = read_json(folder / cohort.FILE_NAME, cohort.FORMAT)
            page = _templates().get_template("cohort.html").render(cohort.cohort_page(content))
        elif (folder / "summary.json").is_file():
            page = _templates().get_template("run.html").render(run_page(published_run(folder)))
        else:
            raise ConfigError(
                f"{folder} holds no summary.json or {comparison.FILE_NAME}. "
                "Give the folder of a run that has ended, or of a comparison."
            )
    except KeyError as error:
        raise StorageError(f"The results in {folder} lack {error}.", "a stored file is damaged") from error
    path = folder / "report.html"
    write_text(path, page)
    return path


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader

    environment = Environment(
        loader=PackageLoader("silonorm.reports"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals["version"] = VERSION
    environment.filters["percent"] = lambda share: f"{100 * share:.2f}%"
    return environment
