"""Counts that a site keeps back. It reads its own figures in scores.jsonl, and sends only a masked term."""

from pathlib import Path

from silonorm.core.errors import RunError
from silonorm.core.files import append_json_line, read_tensors, write_tensors
from silonorm.core.tensors import Tensors
from silonorm.federation.protocol.messages import Collect, Evaluate
from silonorm.federation.site.keyring import Keyring
from silonorm.federation.site.masking import Masker
from silonorm.federation.site.resources import SiteResources
from silonorm.methods.records import Broadcast
from silonorm.uplink import masks

HELD_FORMAT = 1
SCORES_FORMAT = 1
_HELD = "state/counts.safetensors"


def hold(folder: Path, resources: SiteResources, request: Evaluate, down: Broadcast, counts: Tensors) -> None:
    scored = {"round": request.round, "split": request.split}
    metrics = resources.setup.task.metrics(counts, resources.data.classes)
    append_json_line(folder / "scores.jsonl", {"format": SCORES_FORMAT, **scored, "metrics": metrics})
    model = masks.digest([request.run_id, down.numbers()], down.flat())
    write_tensors(folder / _HELD, counts, {"format": HELD_FORMAT, **scored, "model": model})


def masked(folder: Path, resources: SiteResources, keyring: Keyring, request: Collect) -> Tensors:
    """The masks cancel only if all sites scored the same model."""
    assert request.cohort
    counts, held = read_tensors(folder / _HELD, HELD_FORMAT)
    if (held["round"], held["split"]) != (request.round, request.split):
        raise RunError(f"it holds no {request.split} counts of round {request.round}.")
    setup = resources.setup
    return Masker(keyring, request.cohort, held, {}).masked(setup.task.summand(counts, setup.classes))
