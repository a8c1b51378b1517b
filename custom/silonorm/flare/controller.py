"""FLARE's Controller: it runs the coordinator, and fails the job unless the study finishes."""

import gc
import logging
import shutil
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from nvflare.apis.client import Client
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal
from nvflare.widgets.info_collector import InfoCollector

from silonorm.core.errors import ConfigError, RunError, SilonormError
from silonorm.core.process import print_progress
from silonorm.federation.server.inquiries import INQUIRIES
from silonorm.federation.server.run import Run
from silonorm.federation.server.sites import RoundFailed
from silonorm.flare import layout
from silonorm.flare.job import write_study_with_weights
from silonorm.flare.layout import GROUP, Bulletin, record_failure, record_success
from silonorm.flare.simulator import join_simulator
from silonorm.flare.transport import FlareTransport
from silonorm.flare.wire import TRANSFERS_AT_ONCE, Turns
from silonorm.reports.console import closing_table
from silonorm.study import ChangedStudy, ResolvedStudy, load_study


class StudyController(Controller):
    def __init__(
        self,
        aggregator_id: str,
        resume: bool = False,
        readmit: Sequence[str] = (),
        transfers_at_once: int = TRANSFERS_AT_ONCE,
        run_id: str | None = None,
        inquiry: str | None = None,
    ) -> None:
        super().__init__()
        self._aggregator_id = aggregator_id
        self._resume = resume
        self._readmit = readmit
        self._run_id = run_id
        self._inquiry = inquiry
        self._turns = Turns(max(1, transfers_at_once))
        self._simulation = join_simulator()
        self._workspace = Path()
        self._transport: FlareTransport | None = None
        self._current: Run | None = None
        self._bulletin = Bulletin()

    def start_controller(self, fl_ctx: FLContext) -> None:
        self._workspace = Path(fl_ctx.get_workspace().get_run_dir(fl_ctx.get_job_id()))
        self._turns.serve(fl_ctx)
        # The many objects of torch's modules need not be searched for garbage after each large reply.
        gc.freeze()
        if not self._simulation:
            # FLARE would write lines for each task of each site, to each of its logs.
            for name in ("nvflare.private.fed.server", "nvflare.apis.impl.wf_comm_server"):
                logging.getLogger(name).setLevel(logging.WARNING)

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        launch = self._simulation.launch if self._simulation else None
        outcome = launch.outcome if launch else self._workspace / layout.OUTCOME
        try:
            study, folder = self._study_and_folder(fl_ctx)
            summary = self._run(study, folder, abort_signal, fl_ctx)
            record_success(outcome, summary)
        except Exception as error:
            known = isinstance(error, SilonormError)
            cause = str(error) if known else f"{type(error).__name__}: {error}"
            with suppress(SilonormError):
                record_failure(
                    outcome, cause, getattr(error, "exit_status", RunError.exit_status), _is_lasting(error)
                )
            if not known:
                raise
            # Only the controller's panic makes FLARE report a failure.
            self.system_panic(cause, fl_ctx)
        else:
            if self._simulation and not launch and not self._inquiry:
                print(closing_table(summary, folder), flush=True)
        finally:
            self._bulletin.is_over = True

    def process_result_of_unknown_task(
        self, client: Client, task_name: str, client_task_id: str, result: Shareable, fl_ctx: FLContext
    ) -> None:
        """It answers a request that is closed, in which the site is already marked absent."""

    def stop_controller(self, fl_ctx: FLContext) -> None:
        pass

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.ABOUT_TO_END_RUN and self._transport:
            self._transport.wake(client.name for client in fl_ctx.get_engine().get_clients())
        elif event_type == InfoCollector.EVENT_TYPE_GET_STATS and self._transport:
            news: dict[str, Any] = {"awaited": self._transport.awaited()}
            if record := self._current and self._current.record:
                devices = {name: site.device for name, site in record.sites.items() if site.device}
                news |= {"round": record.rounds_saved, "devices": devices}
            collector = fl_ctx.get_prop(InfoCollector.CTX_KEY_STATS_COLLECTOR)
            collector.set_info(GROUP, self._bulletin.model_dump() | news)

    def _study_and_folder(self, fl_ctx: FLContext) -> tuple[ResolvedStudy, Path]:
        if self._simulation:
            study = load_study(self._simulation.study_file)
            return study, self._simulation.results(study.name)
        study = load_study(layout.deployed_study(fl_ctx.get_prop(FLContextKey.APP_ROOT)))
        return study, layout.kept_folder(Path(fl_ctx.get_workspace().get_root_dir()).resolve(), study.name)

    def _run(
        self, study: ResolvedStudy, folder: Path, abort_signal: Signal, fl_ctx: FLContext
    ) -> dict[str, Any]:
        self._transport = transport = FlareTransport(
            self,
            fl_ctx.get_engine().get_component(self._aggregator_id),
            abort_signal,
            fl_ctx,
            min_sites=study.federation.min_sites or len(study.site_names),
            turns=self._turns,
            simulation=self._simulation,
        )
        if self._inquiry:
            with closing(transport):
                return INQUIRIES[self._inquiry](study, self._workspace / layout.RESULTS, transport, self._say)
        self._current = run = Run(
            study,
            folder,
            transport,
            resume=self._resume,
            readmit=self._readmit,
            run_id=self._run_id,
            progress=self._say,
        )
        earlier_summary = _version(folder / "summary.json")
        try:
            return run.run()
        except ChangedStudy:
            with suppress(OSError):
                shutil.copyfile(folder / layout.STUDY_FILE, self._workspace / layout.STORED_STUDY)
            raise
        finally:
            transport.close()
            # A job that was refused at once must not hand back an earlier job's results.
            if not self._simulation and _version(folder / "summary.json") != earlier_summary:
                with suppress(OSError, SilonormError):
                    # FLARE deletes the job's own copy of any pretrained weights.
                    write_study_with_weights(study, folder)
                    left_out = shutil.ignore_patterns("checkpoint", "earlier", ".*")
                    shutil.copytree(folder, self._workspace / layout.RESULTS, ignore=left_out)

    def _say(self, line: str) -> None:
        self._bulletin.add(line)
        # Nobody may be listening any more, which is no reason to stop.
        with suppress(OSError):
            if self._simulation:
                print_progress(line)
            else:
                with (self._workspace / layout.PROGRESS).open("a", encoding="utf-8") as file:
                    print(line, file=file)


def _is_lasting(error: Exception) -> bool:
    return isinstance(error, ConfigError) or (isinstance(error, RoundFailed) and error.lasting)


def _version(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
