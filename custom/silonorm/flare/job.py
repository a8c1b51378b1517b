"""A study as a FLARE job folder. One folder serves the simulator, POC mode and real sites."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from silonorm.core.errors import ConfigError
from silonorm.core.files import copy_file, write_json, write_text, writing
from silonorm.federation.server.checkpoint import readmission_problems
from silonorm.flare.layout import AGGREGATOR, CONTROLLER, EXECUTOR, JOB_STUDY, STUDY_FILE
from silonorm.study import ResolvedStudy, write_study

# A job that only puts questions to the sites.
Inquiry = Literal["cohort", "rehearsal"]

TASKS = ["prepare", "train", "answer", "evaluate", "roll_call", "collect", "describe", "rehearse", "probe"]
TASKS += ["survey"]
_SERVER_FILE = "config_fed_server.json"
# Large arrays are fetched in chunks of this size, a round trip each. FLARE's default is 2 MiB.
_COMMON = {"format_version": 2, "np_download_chunk_size": 8 << 20}
_SERVER = _COMMON | {
    # Seconds until FLARE gives up on a silent site. That is for the study's round_timeout to decide.
    "dead_client_grace_period": 10**9,
    # The pause before a site's next fetch. The executor does the waiting, so this costs no traffic.
    "server": {"task_request_interval": 0.001},
    "components": [{"id": "aggregator", "path": AGGREGATOR, "args": {}}],
}
_CLIENT = _COMMON | {
    # Seconds. FLARE's 5 are too few for a server that is busy with other sites' updates.
    "task_check_timeout": 60,
    "executors": [{"tasks": TASKS, "executor": {"path": EXECUTOR, "args": {}}}],
}
_SIMULATOR_NOTE = """\
This app is deployed nowhere. FLARE's simulator has no allow-list of its own for silonorm, and loads
installed classes only from a job that has a `custom` folder. Real sites never receive this folder:
they check the job against their allow-list, and need not grant `byoc`.
"""
_README = """\
# FLARE job `{name}`

Written by `silonorm job`. It holds no code: the study is `app/config/study.yaml`.

- On one machine: `nvflare simulator` with this folder.
- Across machines: the server and each site install the same version of silonorm, and list its classes
  under `class_allow_list`. Kits provisioned with `silonorm.flare.kits.KitBuilder` already do.
"""


def write_job(
    study: ResolvedStudy,
    folder: Path,
    *,
    resume: bool = False,
    readmit: Sequence[str] = (),
    portable: bool = True,
    run_id: str | None = None,
    inquiry: Inquiry | None = None,
) -> None:
    """Write the job, over an earlier one if `folder` holds that. A `portable` one brings its own weights.

    With a `run_id`, it resumes no other run, and starts that one if the server does not hold it.
    """
    sites, config = list(study.site_names), folder / JOB_STUDY.parent
    with writing(folder):
        problems = readmission_problems(study, resume, readmit)
        # A job whose first write failed has left folders, but no file.
        has_files = folder.is_file() or not all(p.is_dir() or p.match(".*.tmp") for p in folder.rglob("*"))
        if has_files and not (folder / JOB_STUDY).exists():
            problems.append(f"{folder} holds something other than a silonorm job. Choose another folder.")
        if problems:
            raise ConfigError(problems)
        # FLARE runs no job without meta.json, which comes last. The study marks the folder, and comes first.
        (folder / "meta.json").unlink(missing_ok=True)
        write_study(study, folder / JOB_STUDY)
        (config / _SERVER_FILE).unlink(missing_ok=True)
    if portable and study.simulate is None and isinstance(study.model.pretrained, Path):
        # Only the server reads the weights, so only its app carries them.
        apps, server_config = {"app_server": ["server"], "app": sites}, folder / "app_server" / "config"
        write_study(write_study_with_weights(study, server_config), folder / JOB_STUDY)
    else:
        apps, server_config = {"app": ["server", *sites]}, config
        shutil.rmtree(folder / "app_server", ignore_errors=True)

    arguments = {"aggregator_id": "aggregator", "resume": resume, "readmit": list(readmit)}
    arguments |= {key: value for key, value in (("run_id", run_id), ("inquiry", inquiry)) if value}
    workflow = {"id": "study", "path": CONTROLLER, "args": arguments}
    write_json(server_config / _SERVER_FILE, _SERVER | {"workflows": [workflow]})
    write_json(config / "config_fed_client.json", _CLIENT)
    # FLARE wants both folders of every app, and git keeps no empty one.
    write_text(folder / "simulator" / "custom" / "README.md", _SIMULATOR_NOTE)
    write_text(folder / "simulator" / "config" / ".keep", "")
    write_text(folder / "README.md", _README.format(name=study.name))
    wants_gpus = study.device != "cpu" and inquiry != "cohort"
    meta = {
        "name": study.name,
        "deploy_map": apps | {"simulator": []},
        "min_clients": fewest_sites(study, inquiry),
        "resource_spec": {site: {"num_of_gpus": 1} for site in sites if wants_gpus},
    }
    write_json(folder / "meta.json", meta)


def fewest_sites(study: ResolvedStudy, inquiry: Inquiry | None = None) -> int:
    """With which a job may start. A rehearsal reports the sites that are away."""
    sites = len(study.site_names)
    return {"cohort": sites, "rehearsal": 1, None: min(study.federation.min_sites or sites, sites)}[inquiry]


def write_study_with_weights(study: ResolvedStudy, folder: Path) -> ResolvedStudy:
    """Write the study into `folder`, with its own copy of any file of pretrained weights. Returns it."""
    if isinstance(weights := study.model.pretrained, Path):
        copy = (folder / "pretrained" / weights.name).absolute()
        copy_file(weights, copy)
        with writing(copy.parent):
            for earlier in set(copy.parent.iterdir()) - {copy}:
                earlier.unlink()
        study = study.model_copy(update={"model": study.model.model_copy(update={"pretrained": copy})})
    write_study(study, folder / STUDY_FILE)
    return study
