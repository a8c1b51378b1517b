"""See a study through at real sites: submit it, show how it goes, resume it, and fetch its results."""

import secrets
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from silonorm.core.errors import ConfigError, RunError
from silonorm.core.files import natural_order, read_json, write_json, writing
from silonorm.core.process import Say
from silonorm.federation.server.summary import read_summary
from silonorm.flare.admin import (
    Administrator,
    ServerAway,
    SitesAway,
    SiteWatch,
    administer,
    early_end,
    keep_results,
    require_sites,
    sites_line,
)
from silonorm.flare.job import Inquiry, fewest_sites
from silonorm.flare.layout import (
    MAX_RESUMES,
    OUTCOME,
    STORED_STUDY,
    Bulletin,
    passing_cause,
    summary_or_raise,
)
from silonorm.reports.figures import counted
from silonorm.study import ResolvedStudy, load_study, resumed
from silonorm.study.file import stored_study

# What the coordinator's command keeps of a study that is under way, so that it can be started again.


SUBMISSION_FORMAT = 2


class Job(BaseModel):
    # Chosen before the job is submitted, and so before it has an id.
    token: str | None = None
    id: str | None = None
    # When the server that was last seen to hold the job had started.
    server_start: float | None = None
    # Why the command itself gave the job up.
    given_up: str | None = None


class Submission(BaseModel):
    format: int = SUBMISSION_FORMAT
    name: str
    # Of the keys that the user stated. Format 1 has that of all keys, as its release filled them in.
    fingerprint: str
    # With every key, as it runs. Format 1 has none.
    study: dict[str, Any] | None = None
    # None stands for whichever run of that name the server holds.
    run_id: str | None
    # For the next job. The server starts the run of that id if it has nothing of it to resume.
    resume: bool
    # For the next job only, since each readmission restarts the control variates.
    readmit: list[str] = []
    job: Job | None = None
    # Whether the server has a checkpoint, from which fewer than all sites can go on.
    has_begun: bool = False
    furthest_round: int = 0
    resumptions: int = 0
    # The jobs that have ended since the study last got further.
    fruitless: int = 0


class SubmissionFile:
    """It lies beside the results' folder, which is made anew when the results arrive."""

    def __init__(self, folder: Path) -> None:
        self.path = folder.with_name(f"{folder.name}.job.json")

    def read(self) -> Submission | None:
        return (
            Submission.model_validate(read_json(self.path, SUBMISSION_FORMAT)) if self.path.exists() else None
        )

    def write(self, submission: Submission) -> None:
        write_json(self.path, submission.model_dump())

    @contextmanager
    def held(self) -> Iterator[None]:
        lock = FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=0)
        with writing(self.path):
            try:
                lock.acquire()
            except Timeout as error:
                raise ConfigError(
                    f"Another command is already following the study in {self.path}."
                ) from error
        try:
            yield
        finally:
            lock.release()


# See a study through at real sites: submit it, show how it goes, resume it, and fetch its results.
#
# A study is a series of FLARE jobs, because FLARE starts no job again, and takes no restarted site into one.
# Each decision is on disk before it is acted on, so this can be stopped at any moment.


POLL_SECONDS = 1.0
# The server is asked less often once the study has run for this long without a fault.
SETTLED_SECONDS, SETTLED_POLL_SECONDS = 600.0, 10.0
# Of the administrator's commands.
COMMAND_SECONDS = 15.0
# A site that has owed a reply for this long is asked whether it still runs the job.
SUSPECT_SECONDS = 3.0
# Where fewer than all sites will do, the others have this long to come back before a job starts.
STRAGGLER_SECONDS = 60.0
# Before each job in a row that gets no further. The study is given up when these run out.
PAUSES = (0.0, 5.0, 30.0, 120.0, 600.0)


@dataclass
class Supervisor:
    kit: Path
    study: ResolvedStudy
    folder: Path
    say: Say
    max_resumes: int = MAX_RESUMES
    # Called at each look.
    tick: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._file, self._watch = SubmissionFile(self.folder), SiteWatch()
        self._last_note = self._last_sites_line = ""
        # Those for whose sake a job was replaced, and that have not taken part since.
        self._called_back: set[str] = set()
        self._last_readmitted: list[str] = []

    def run(self, resume: bool = False, readmit: Sequence[str] = (), patient: bool = False) -> dict[str, Any]:
        """Returns the summary. Unless `patient`, a new study is refused if the server or a site is away."""
        with self._file.held():
            is_taken_up = self._take_up(readmit)
            while True:
                try:
                    with administer(self.kit, COMMAND_SECONDS) as admin:
                        if not is_taken_up:
                            self._begin(admin, resume, readmit, patient)
                            is_taken_up = True
                        return self._see_through(admin)
                except ServerAway as error:
                    if not (is_taken_up or patient):
                        raise
                    self._note(f"{error} Trying again until it is back")
                    self._pause(POLL_SECONDS)

    def _take_up(self, readmit: Sequence[str]) -> bool:
        """Whether an earlier command left this very study under way."""
        earlier = self._file.read()
        if not earlier or earlier.name != self.study.name:
            return False
        if earlier.study is None:
            # Only the server knows what that release ran. It starts the run if it has nothing of it.
            earlier.resume = True
        elif earlier.fingerprint == self.study.fingerprint(self.study.stated):
            stored = stored_study(earlier.study, self._file.path.name)
            self.study = resumed(self.study, stored)
        else:
            return False
        self._submission = earlier
        if readmit and not earlier.job:
            earlier.readmit = list(readmit)
        self.say(f"Taking up the study where {self._file.path.name} left it")
        return True

    def _begin(self, admin: Administrator, resume: bool, readmit: Sequence[str], patient: bool) -> None:
        study, earlier = self.study, self._file.read()
        if earlier and earlier.job and (job_id := admin.running_job(earlier.name)):
            raise ConfigError(
                f"Job {job_id} still runs the study as it was before you changed it. Restore the study to "
                "follow that job, or abort it with `nvflare job abort`."
            )
        if (job_id := admin.running_job(study.name)) and (readmit or not resume):
            raise ConfigError(
                f"Job {job_id} is running a study named {study.name}. Follow it with --resume alone, or "
                "abort it with `nvflare job abort`."
            )
        self._submission = Submission(
            name=study.name,
            fingerprint=study.fingerprint(study.stated),
            study=study.model_dump(mode="json"),
            run_id=None if resume else secrets.token_hex(8),
            readmit=list(readmit),
            job=Job(id=job_id) if job_id else None,
            resume=resume,
            has_begun=resume,
        )
        if not (patient or job_id):
            require_sites(admin, study, self._sites_needed)
        self._save()

    def _see_through(self, admin: Administrator) -> dict[str, Any]:
        self._last_note = ""
        while True:
            job = self._current_job(admin)
            record = self._follow(admin, job)
            cause = job.given_up
            if record["status"].startswith("FINISHED"):
                assert job.id
                with admin.workspace(job.id) as workspace:
                    if self._adopts_stored_study(workspace):
                        continue
                    outcome = workspace / OUTCOME
                    own_cause = passing_cause(outcome) if outcome.exists() else early_end(record)
                    if own_cause and not cause and record["status"] == "FINISHED:ABORTED":
                        self._close(workspace)
                        raise RunError(f"Somebody aborted job {job.id}. To go on, add --resume.")
                    if not own_cause:
                        self._close(workspace)
                        return summary_or_raise(outcome)
                    cause = cause or own_cause
                    if self._is_hopeless:
                        keep_results(workspace, self.folder, self.say)
            self._prepare_to_resume(cause or early_end(record))

    def _adopts_stored_study(self, workspace: Path) -> bool:
        """The server refuses a study that differs from its run's, which it may do only in its defaults."""
        if not (path := workspace / STORED_STUDY).exists():
            return False
        try:
            study = resumed(self.study, load_study(path))
        except ConfigError:
            self._close(workspace)
            raise
        if study.fingerprint() == self.study.fingerprint():
            return False
        self.say("Going on with the settings that the server stored with the run")
        self.study, submission = study, self._submission
        submission.format, submission.fingerprint = SUBMISSION_FORMAT, study.fingerprint(study.stated)
        submission.study, submission.job = study.model_dump(mode="json"), None
        submission.readmit = self._last_readmitted
        self._save()
        return True

    def _close(self, workspace: Path) -> None:
        keep_results(workspace, self.folder, self.say)
        self._file.path.unlink()

    @property
    def _is_hopeless(self) -> bool:
        return self._submission.resumptions >= self.max_resumes or self._submission.fruitless >= len(PAUSES)

    def _prepare_to_resume(self, cause: str) -> None:
        submission, is_hopeless = self._submission, self._is_hopeless
        done, submission.job, submission.resume = submission.resumptions, None, True
        if is_hopeless:
            reason = "--max-resumes" if done >= self.max_resumes else f"the last {len(PAUSES)} got no further"
            submission.resumptions = submission.fruitless = 0
            self._save()
            raise RunError(
                f"{cause} Giving up after {counted(done, 'resumption')} ({reason}). "
                "Repeat the command to go on."
            )
        pause = PAUSES[submission.fruitless]
        submission.resumptions, submission.fruitless = done + 1, submission.fruitless + 1
        self._save()
        self.say(
            f"{cause} Resuming{f' in {pause:.0f} s' if pause else ''} ({done + 1} of {self.max_resumes})"
        )
        self._pause(pause)

    # Submitting

    def _current_job(self, admin: Administrator) -> Job:
        submission = self._submission
        if (job := submission.job) and job.token and not job.id:
            job.id = admin.submitted_with(job.token)
        if not (job and job.id):
            self._await_sites(admin)
            submission.job = job = Job(token=secrets.token_hex(16))
            self._save()
            resume = submission.resume and bool(self.study.rounds)
            options = {"resume": resume, "readmit": submission.readmit, "run_id": submission.run_id}
            job.id = admin.submit_study(self.study, job.token, **options)
            self._note(f"Submitted job {job.id}")
        self._last_readmitted, submission.readmit = submission.readmit, []
        self._save()
        return job

    @property
    def _sites_needed(self) -> int:
        return fewest_sites(self.study) if self._submission.has_begun else len(self.study.site_names)

    def _await_sites(self, admin: Administrator) -> None:
        """A site that still runs a job that the server has lost drops it at its next heartbeat."""
        sites, since = self.study.site_names, time.monotonic()
        while True:
            running = {job.job_id for job in admin.session.get_system_info().job_info}
            jobs = self._watch.jobs(admin, sites)
            missing = [site for site in sites if site not in jobs or jobs[site] - running]
            has_waited = time.monotonic() - since > STRAGGLER_SECONDS
            if not missing or (has_waited and len(sites) - len(missing) >= self._sites_needed):
                return
            if offline := [site for site in missing if site not in jobs]:
                self._note(f"Waiting for {', '.join(offline)} to connect")
            self._pause(POLL_SECONDS)

    # Following

    def _follow(self, admin: Administrator, job: Job) -> dict[str, Any]:
        """FLARE's record of the job, once the job is over."""
        assert job.id
        lines_shown, since = 0, time.monotonic()
        while True:
            system, record = admin.session.get_system_info(), admin.record(job.id)
            status, server_start = record["status"], system.server_info.start_time
            if status.startswith("FINISHED") or status == "DELETED":
                return record
            is_running = job.id in {each.job_id for each in system.job_info}
            if (is_running or status == "SUBMITTED") and job.server_start != server_start:
                job.server_start = server_start
                self._save()
            if not is_running and job.server_start != server_start:
                # FLARE lists it as running for ever.
                self._give_up(admin, job, "The server was restarted.")
                return record
            if job.given_up:
                admin.abort(job.id)
            elif status == "SUBMITTED" and record.get("schedule_count"):
                # FLARE would wait up to ten minutes between its tries.
                self._give_up(admin, job, f"FLARE could not start the job: {record['schedule_history'][-1]}.")
            elif status == "RUNNING" and is_running and (bulletin := admin.bulletin(job.id)):
                for line in bulletin.lines_after(lines_shown):
                    self.say(line)
                lines_shown = bulletin.lines_said
                self._note_progress(bulletin)
                self._look_at_sites(admin, job, bulletin)
            is_settled = time.monotonic() - since > SETTLED_SECONDS
            self._pause(SETTLED_POLL_SECONDS if is_settled else POLL_SECONDS)

    def _note_progress(self, bulletin: Bulletin) -> None:
        submission = self._submission
        is_further = bulletin.round > submission.furthest_round
        submission.furthest_round = max(submission.furthest_round, bulletin.round)
        if (is_further and submission.fruitless) or (bulletin.devices and not submission.has_begun):
            submission.fruitless, submission.has_begun = 0, bool(self.study.rounds)
            self._save()

    def _look_at_sites(self, admin: Administrator, job: Job, bulletin: Bulletin) -> None:
        assert job.id
        suspects = {site for site, seconds in bulletin.awaited.items() if seconds > SUSPECT_SECONDS}
        jobs = self._watch.jobs(admin, suspects) if suspects else {}
        left_out = {site for site in jobs if job.id not in jobs[site]}
        # The sites leave a job that has ended, which it may have done since the bulletin.
        if left_out and ((latest := admin.bulletin(job.id)) is None or latest.is_over):
            return
        if bulletin.devices:
            self._called_back &= bulletin.awaited.keys()
        line = sites_line(self.study.site_names, bulletin, suspects - jobs.keys(), left_out)
        if line != self._last_sites_line and (bulletin.devices or suspects - jobs.keys()):
            self._last_sites_line = line
            self.say(line)
        # A site that can never start its job must not end one job after another, unless it is needed.
        is_needed = len(self.study.site_names) - len(left_out) < self._sites_needed
        if left_out and (is_needed or (left_out - self._called_back and not self._is_hopeless)):
            self._called_back |= left_out
            self._give_up(
                admin,
                job,
                f"{', '.join(sorted(left_out, key=natural_order))} came back, and needs a new job.",
            )

    def _give_up(self, admin: Administrator, job: Job, cause: str) -> None:
        assert job.id
        job.given_up = job.given_up or cause
        self._save()
        admin.abort(job.id)

    def _save(self) -> None:
        self._file.write(self._submission)

    def _note(self, line: str) -> None:
        if line != self._last_note:
            self.say(line)
        self._last_note = line

    def _pause(self, seconds: float) -> None:
        self.tick()
        time.sleep(seconds)


# Carry out work at real sites, with an administrator's kit.


def checked_kit(kit: Path | str, study: ResolvedStudy, site_configs: Path | str | None) -> Path:
    if site_configs:
        raise ConfigError("Give --kit for real sites, or --site-configs for site files here, not both.")
    if study.simulate:
        raise ConfigError("--kit reaches real sites, so the study needs `sites:` and not `simulate:`.")
    if not (Path(kit) / "startup" / "fed_admin.json").is_file():
        raise ConfigError(f"--kit: {kit} is not an administrator's kit, which holds startup/fed_admin.json.")
    return Path(kit).resolve()


def inquire(kit: Path, study: ResolvedStudy, inquiry: Inquiry, folder: Path, say: Say) -> dict[str, Any]:
    with administer(kit) as admin:
        require_sites(admin, study, fewest_sites(study, inquiry))
        job_id = admin.submit_study(study, inquiry=inquiry)
        say(f"Submitted job {job_id}. A site that has not checked its data yet does so first")
        admin.wait(job_id)
        return admin.fetch(job_id, folder, say, inquiry)


def run_at_sites(
    kit: Path, say: Say, jobs: Sequence[tuple[ResolvedStudy, Path]], tick: Callable[[], None]
) -> Generator[tuple[int, str | None], None, None]:
    """One study after another. Yields each one's index and error as it ends."""
    for index, (study, folder) in enumerate(jobs):
        say(f"Running {study.name}")
        resume = (folder / "summary.json").exists() and bool(read_summary(folder)["rounds_completed"])
        try:
            Supervisor(kit, study, folder, say, tick=tick).run(resume, patient=index > 0)
        except (ServerAway, SitesAway):
            raise
        except (ConfigError, RunError) as failure:
            yield index, str(failure)
        else:
            yield index, None
