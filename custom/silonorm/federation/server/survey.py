"""The server's side of `silonorm cohort`: one request to each site, and the table of their answers."""

import secrets
from pathlib import Path
from typing import Any

from silonorm.artifacts.folders import claim
from silonorm.core.errors import ConfigError
from silonorm.core.progress import Say
from silonorm.federation.protocol.transport import Transport
from silonorm.federation.server.checkpoint import Ledger
from silonorm.federation.server.requests import Requester
from silonorm.reports import cohort
from silonorm.reports.report import write_report
from silonorm.study import Study
from silonorm.version import VERSION


def survey(study: Study, folder: Path, transport: Transport, say: Say) -> dict[str, Any]:
    """Writes cohort.json, cohort.csv and report.html, and returns the content of the first."""
    with claim(folder, False, say, "cohort"):
        say(f"Asking {len(study.site_names)} sites to describe their patients")
        ledger = Ledger(run_id=secrets.token_hex(8), study={})
        columns = Requester(study, ledger, transport, folder, say).describe()
        if len({tuple(column.classes) for column in columns.values()}) > 1:
            raise ConfigError(
                "The sites differ in their classes. List the classes in the study, and map to them in each "
                "site file."
            )
        content = {
            "format": cohort.FORMAT,
            "silonorm": VERSION,
            "name": study.name,
            "characteristics": list(study.evaluation.subgroups),
            "sites": {site: column.model_dump(mode="json") for site, column in columns.items()},
        }
        content["warnings"] = cohort.warnings(content)
        cohort.write_cohort(folder, content)
        write_report(folder)
        return content
