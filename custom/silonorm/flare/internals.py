"""All that reaches past FLARE's public API. Check this file first for a new FLARE release. No torch."""

import logging
import re
import shlex
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import psutil
from nvflare import SimulatorRunner
from nvflare.apis.controller_spec import Task
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.fuel.f3.mpm import MainProcessMonitor
from nvflare.fuel.f3.sfm.sfm_conn import SfmConnection
from nvflare.fuel.f3.sfm.sfm_endpoint import SfmEndpoint
from nvflare.fuel.utils.config_service import ConfigService

from silonorm.flare.layout import UNSAFE_IN_COMMANDS


def adjust_calling_simulator() -> tuple[Path, bool] | None:
    """If a simulator is building the caller: its job's folder, and whether each site has its own thread.

    The runner is taken from the call stack because no event comes early enough: by START_RUN, another
    thread may already be starting the sites.
    """
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    runner = next((caller for caller in callers if isinstance(caller, SimulatorRunner)), None)
    if runner is None:
        return None
    arguments, sites = runner.args, len(runner.client_names)
    # `-gpu 0,[1,2]` makes two groups, each with its own threads.
    gpu_groups = re.sub(r"\[.*?\]", "", arguments.gpu or "").count(",") + 1
    if runner.threads is None and gpu_groups == 1:
        # With FLARE's default of one thread, each task starts a process and imports torch anew.
        arguments.threads = sites
    if runner.log_config == "concise":
        # FLARE's default prints a line for each task of each site. `-l full` brings everything back.
        arguments.log_config = "WARNING"
        logging.getLogger().setLevel(logging.WARNING)
    # The simulator joins a site's command line with spaces and splits it again.
    sys.executable = shlex.quote(sys.executable)
    if any(mark in arguments.workspace for mark in UNSAFE_IN_COMMANDS):
        scratch = tempfile.TemporaryDirectory()
        MainProcessMonitor.add_cleanup_cb(scratch.cleanup)
        link = Path(scratch.name) / "workspace"
        link.symlink_to(arguments.workspace)
        arguments.workspace = str(link)
    return Path(arguments.job_folder), arguments.threads * gpu_groups == sites


def simulated_sites_running() -> set[str]:
    """The sites that have a process. The simulator tells the server nothing when one dies."""
    names = set()
    for child in psutil.Process().children():
        with suppress(psutil.Error, ValueError):
            words = child.cmdline()
            names.add(words[words.index("--client") + 1])
    return names


def look_for_settings_in(kit: Path) -> None:
    """An administrator's session would search all below the working directory for `comm_config` files."""
    ConfigService.initialize({}, [str(kit)])


def set_patience(fl_ctx: FLContext, *, fetch: float, check: float, submit: float) -> None:
    """Seconds before a site tries a step of a task again. A job's settings cannot follow a message's size."""
    runner = fl_ctx.get_prop(FLContextKey.RUNNER)
    fl_ctx.get_engine().client.communicator.timeout = fetch
    runner.task_check_timeout, runner.submit_task_result_timeout = check, submit


def forget_resends(task: Task) -> None:
    """FLARE can list a task that it sent again twice, and its monitor thread then dies removing it."""
    del task.client_tasks[1:]


def replace_connections_atomically() -> None:
    """FLARE drops a site's stale connection just before it lists the new one.

    If the stale one reports its end in between, the site counts as gone for as long as the new one lasts.
    """
    remove = SfmEndpoint.remove_connection

    def remove_after_any_replacement(endpoint: SfmEndpoint, sfm_conn: SfmConnection) -> None:
        with endpoint.lock:
            pass
        remove(endpoint, sfm_conn)

    SfmEndpoint.remove_connection = remove_after_any_replacement
