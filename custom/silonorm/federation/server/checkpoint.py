"""The server's checkpoint: a file for each saved round. The latest and the best round's are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from silonorm.core.errors import ConfigError
from silonorm.core.files import DamagedFile, StorageError, read_tensors, write_tensors
from silonorm.core.settings import nearest_name, validate
from silonorm.core.tensors import Tensors, as_group, in_group
from silonorm.federation.messages import Ready, Scored, Trained
from silonorm.methods.base import Method
from silonorm.methods.migration import from_format_1
from silonorm.methods.plan import ServerState
from silonorm.nn.models.pretrained import WeightsFile
from silonorm.results.schema import SUMMED
from silonorm.study import ChangedStudy, Study
from silonorm.study.upgrade import upgraded

CHECKPOINT_FORMAT = 2
# Beyond so many, an absence that is like an earlier one is only counted there.
LISTED_ABSENCES = 1000

# Counts by site.
Tallies = dict[str, Tensors]


class Traffic(BaseModel):
    up: int = 0
    down: int = 0


class Absence(BaseModel):
    round: int
    site: str
    during: str
    cause: str
    # How often it happened again without being listed, and when last.
    repeats: int = 0
    last_round: int | None = None


class Ledger(BaseModel):
    """All that the server remembers besides tensors."""

    run_id: str
    study: dict[str, Any]
    round: int = 0
    roster: dict[str, Ready] = {}
    weights: dict[str, float] = {}
    # The sites that only test. They have no weight, and their figures are kept apart.
    external: list[str] = []
    # The state that goes with each site's last accepted update.
    state_ids: dict[str, str] = {}
    variates_since: int = 0
    best_round: int | None = None
    best_state_ids: dict[str, str] = {}
    training_bytes: Traffic = Traffic()
    other_bytes: Traffic = Traffic()
    exchanges: int = 0
    seconds: float = 0
    absences: list[Absence] = []
    # The privacy that each site has spent on this run, as it last said.
    epsilons: dict[str, float] = {}
    fellow_epsilons: dict[str, float] = {}
    # Under `privacy.secure`: the last round's sites, each tensor's next grid, and how many proved too small.
    cohort: list[str] = []
    grids: dict[str, tuple[int, int]] = {}
    widenings: int = 0
    readmissions: list[tuple[int, str]] = []
    data_changes: list[tuple[int, str]] = []
    pretrained: WeightsFile | None = None

    @property
    def members(self) -> list[str]:
        return [site for site in self.roster if site not in self.external]

    def note_absence(self, new: Absence) -> None:
        """A day of lockstep can be a million rounds, and each checkpoint holds this list."""
        earlier = reversed(self.absences) if len(self.absences) >= LISTED_ABSENCES else ()
        for old in earlier:
            if (old.site, old.during, old.cause) == (new.site, new.during, new.cause):
                old.repeats, old.last_round = old.repeats + 1, new.round
                return
        self.absences.append(new)

    def note_privacy_spent(self, replies: Mapping[str, Ready | Trained | Scored]) -> None:
        self.epsilons |= {site: reply.epsilon for site, reply in replies.items() if reply.epsilon is not None}
        self.fellow_epsilons |= {
            site: each.fellow_epsilon for site, each in replies.items() if each.fellow_epsilon
        }


@dataclass
class Checkpoint:
    ledger: Ledger
    state: ServerState
    optimizer: Tensors = field(default_factory=dict)
    # Of this round, if it was validated, and of the best round.
    validation: Tallies = field(default_factory=dict)
    best_validation: Tallies = field(default_factory=dict)

    def forget_best_round(self) -> None:
        self.ledger.best_round, self.ledger.best_state_ids, self.best_validation = None, {}, {}


def save_checkpoint(run_folder: Path, checkpoint: Checkpoint) -> None:
    ledger = checkpoint.ledger
    tensors = checkpoint.state.flat() | as_group(checkpoint.optimizer, _optimizer_group(checkpoint.state))
    for group, tallies in (
        ("validation", checkpoint.validation),
        ("best_validation", checkpoint.best_validation),
    ):
        for site, counts in tallies.items():
            tensors |= as_group(counts, f"{group}/{site}")
    header = ledger.model_dump(mode="json") | {
        "format": CHECKPOINT_FORMAT,
        "scalars": checkpoint.state.numbers(),
    }
    write_tensors(_path(run_folder, ledger.round), tensors, header, "crc32")
    wanted = {_path(run_folder, number) for number in (ledger.round, ledger.best_round) if number is not None}
    for path in [*_stored(run_folder), *run_folder.glob("checkpoint/.*.tmp")]:
        if path not in wanted:
            path.unlink()


def load_checkpoint(run_folder: Path, method: Method, round_number: int | None = None) -> Checkpoint:
    """The latest, unless a round is given."""
    if round_number is None and not _stored(run_folder):
        raise ConfigError(
            f"Cannot resume: {run_folder} holds no checkpoint. Check --out, or start a new run."
        )
    path = _stored(run_folder)[-1] if round_number is None else _path(run_folder, round_number)
    try:
        tensors, header = read_tensors(path, CHECKPOINT_FORMAT)
    except DamagedFile as error:
        raise StorageError(f"{error} {_remedy(run_folder, path)}", error.shareable) from error
    if header["format"] == 1:
        tensors = from_format_1(method.name, tensors, header["scalars"])
    ledger = Ledger.model_validate(header)
    validation, best_validation = (
        {
            site: counts
            for site in (*ledger.roster, SUMMED)
            if (counts := in_group(tensors, f"{group}/{site}"))
        }
        for group in ("validation", "best_validation")
    )
    state = method.records.server.from_flat(tensors, header["scalars"])
    return Checkpoint(ledger, state, in_group(tensors, _optimizer_group(state)), validation, best_validation)


def _optimizer_group(state: ServerState) -> str:
    """Where the server's optimiser is stored. A method's state may have an `optimizer` of its own."""
    return "server_optimizer" if hasattr(state, "optimizer") else "optimizer"


def has_checkpoint(run_folder: Path) -> bool:
    return bool(_stored(run_folder))


def holds_run(run_folder: Path, run_id: str) -> bool:
    """A damaged checkpoint is taken for that run's, so that resuming reports it."""
    if not (stored := _stored(run_folder)):
        return False
    try:
        return bool(read_tensors(stored[-1], CHECKPOINT_FORMAT)[1]["run_id"] == run_id)
    except DamagedFile:
        return True


def resumable_checkpoint(run_folder: Path, study: Study) -> Checkpoint:
    """The latest checkpoint, if `study` is the same study."""
    checkpoint = load_checkpoint(run_folder, study.loaded_method)
    stored = upgraded(checkpoint.ledger.study)
    before, now = validate(Study, stored, None, "the checkpoint's study").identity(), study.identity()
    # Format 1 left some of a method's settings open, to follow the rounds.
    unsettled = {f"method.{key}" for key, value in stored["method"].items() if value is None}
    unsettled &= {key for key, value in before.items() if value is not None}
    compared = (before.keys() | now.keys()) - unsettled
    if changed := [key for key in compared if before.get(key) != now.get(key)]:
        raise ChangedStudy({key: (before.get(key), now.get(key)) for key in changed})
    if study.rounds < (done := checkpoint.ledger.round):
        raise ConfigError(f"Cannot resume: rounds is {study.rounds}, but {done} are already done.")
    return checkpoint


def readmission_problems(study: Study, resume: bool, readmit: Sequence[str]) -> list[str]:
    problems = [
        f"Cannot readmit {site!r}, which is not in the study. {nearest_name(site, list(study.site_names))}"
        for site in readmit
        if site not in study.site_names
    ]
    if resume and not study.rounds:
        problems.append("An evaluation has nothing to resume. Leave --resume out.")
    if readmit and not resume:
        problems.append("--readmit goes with --resume. Add --resume to take a site back into its run.")
    return problems


def _remedy(run_folder: Path, damaged: Path) -> str:
    """An earlier checkpoint is the best round's, whose states the sites keep too."""
    earlier = [path for path in _stored(run_folder) if path < damaged]
    if not earlier:
        return "Restore it from a backup, or start a new run."
    number = int(earlier[-1].stem.removeprefix("round-"))
    return (
        f"Restore it from a backup. Or move it out of that folder and resume, to go on from round {number}."
    )


def _path(run_folder: Path, round_number: int) -> Path:
    return run_folder / "checkpoint" / f"round-{round_number:06d}.safetensors"


def _stored(run_folder: Path) -> list[Path]:
    return sorted(run_folder.glob("checkpoint/round-*.safetensors"))
