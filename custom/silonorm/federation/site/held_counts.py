"""Counts that a site keeps back. It reads its own figures in scores.jsonl, and sends only a masked term."""

from pathlib import Path

from silonorm.core.errors import RunError
from silonorm.core.files import append_json_line, read_tensors, write_tensors
from silonorm.core.tensors import Tensors, as_group, in_group
from silonorm.federation.protocol.messages import Collect, Evaluate
from silonorm.federation.protocol.subgroups import group_name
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
    task, own, classes = resources.setup.task, in_group(counts, "own"), resources.data.classes
    is_test = request.split == "test"
    metrics = task.test_metrics(own, classes, request.threshold) if is_test else task.metrics(own, classes)
    append_json_line(folder / "scores.jsonl", {"format": SCORES_FORMAT, **scored, "metrics": metrics})
    model = masks.digest([request.run_id, down.numbers()], down.flat())
    write_tensors(folder / _HELD, counts, {"format": HELD_FORMAT, **scored, "model": model})


def masked(folder: Path, resources: SiteResources, keyring: Keyring, request: Collect) -> Tensors:
    """The masks cancel only if all sites scored the same model."""
    assert request.cohort
    counts, held = read_tensors(folder / _HELD, HELD_FORMAT)
    if (held["round"], held["split"]) != (request.round, request.split):
        raise RunError(f"it holds no {request.split} counts of round {request.round}.")
    summed = keyring.summed_subgroups(request.cohort) if request.split == "test" else []
    held_as = {"own": "own"} | {
        group_name(position): group_name(resources.test_subgroups.index(each))
        for position, each in enumerate(summed)
    }
    setup = resources.setup
    terms: Tensors = {}
    for group, own_name in held_as.items():
        terms |= as_group(setup.task.summand(in_group(counts, own_name), setup.classes), group)
    return Masker(keyring, request.cohort, held, {}).masked(terms)
