"""Counts that a site keeps back. It reads its own figures in scores.jsonl, and sends only a masked term.

The same images cannot be drawn anew. So one model's counts on one split leave a real site in one way only,
whatever the job: openly, or in a sum with the same sites on the same data.
"""

from pathlib import Path

from silonorm.core.errors import RunError
from silonorm.core.files import append_json_line, read_json, read_tensors, write_json, write_tensors
from silonorm.core.tensors import Tensors, as_group, in_group
from silonorm.federation.messages import Collect, Evaluate, group_name, origin_of
from silonorm.federation.site.evaluate import AT_HOME
from silonorm.federation.site.resources import SiteResources
from silonorm.federation.site.secure import UNBOUND, Keyring, Masker, locked
from silonorm.methods.plan import Broadcast
from silonorm.methods.workbench import Workbench
from silonorm.privacy import masks
from silonorm.tasks.operating_point import OperatingPoint

HELD_FORMAT = 2
SCORES_FORMAT = 1
COUNTED_FORMAT = 1
_HELD = "state/counts.safetensors"


def scored_name(bench: Workbench, request: Evaluate) -> str:
    """For the weights, the split and any state of the site's own. It is the same in every job."""
    state = origin_of(request.state_id) if bench.plan.is_personal(bench.setup) else None
    weights = {name: each.detach().cpu() for name, each in bench.network.named_parameters()}
    return masks.digest([request.split, state], weights)[:32]


def release(folder: Path, site: str, scored: str, group: dict[str, list[str | None]]) -> None:
    """Note that those counts leave in a sum over `group`, or openly if it is empty. Refuse another way.

    The server names the study, and with it the site's `folder`, so the notes lie beside that.
    """
    notes = folder.with_name(f"{site}.counted")
    path = notes / f"{scored}.json"
    with locked(notes):
        if not path.exists():
            write_json(path, {"format": COUNTED_FORMAT, "group": group})
        earlier = read_json(path, COUNTED_FORMAT)["group"]
    if earlier == group:
        return
    if earlier.keys() == group.keys():
        changed = ", ".join(name for name in sorted(group) if group[name] != earlier[name])
        how = f"in a sum with other data or another state at {changed}"
    else:
        how = f"in a sum over {', '.join(sorted(earlier))}" if earlier else "openly"
    raise RunError(
        f"it has given this model's counts before, {how}. The difference would show one site's hidden "
        "counts. Score the model as it was scored then, or at new sites by themselves."
    )


def hold(
    folder: Path,
    resources: SiteResources,
    request: Evaluate,
    down: Broadcast,
    counts: Tensors,
    scored: str,
    point: OperatingPoint,
) -> None:
    asked = {"round": request.round, "split": request.split}
    task, classes = resources.setup.task.at(point), resources.data.classes
    if request.split == "test":
        metrics = task.test_metrics(in_group(counts, AT_HOME), classes)
    else:
        metrics = task.metrics(in_group(counts, "own"), classes)
    append_json_line(folder / "scores.jsonl", {"format": SCORES_FORMAT, **asked, "metrics": metrics})
    header = asked | {
        "format": HELD_FORMAT,
        "told": masks.digest(request.model_dump(exclude=UNBOUND), down.flat()),
        "scored": scored,
        "state": origin_of(request.state_id),
        "data": resources.split_digests[request.split],
    }
    write_tensors(folder / _HELD, counts, header)


def masked(folder: Path, resources: SiteResources, keyring: Keyring, request: Collect) -> Tensors:
    """The masks cancel only if all sites were told the same, and so scored the same model."""
    assert request.cohort
    cohort, setup, split = request.cohort, resources.setup, request.split
    counts, held = read_tensors(folder / _HELD, HELD_FORMAT)
    wanted = request.round, split, cohort.states.get(keyring.site), resources.split_digests[split]
    if tuple(map(held.get, ("round", "split", "state", "data"))) != wanted:
        raise RunError(f"it holds no {split} counts of round {request.round}.")
    states = cohort.states if resources.method.plan().is_personal(setup) else {}
    group = {site: [offer.splits[split], states.get(site)] for site, offer in keyring.offers(cohort).items()}
    release(folder, keyring.site, held["scored"], group)
    summed = keyring.summed_subgroups(cohort) if split == "test" else []
    held_as = {"own": "own"} | {
        group_name(position): group_name(resources.test_subgroups.index(each))
        for position, each in enumerate(summed)
    }
    terms: Tensors = {}
    for name, own_name in held_as.items():
        terms |= as_group(setup.task.summand(in_group(counts, own_name), setup.classes), name)
    return Masker(keyring, request, held["told"]).masked(terms)
