"""How a run was made: as a table of settings, and as a paragraph for a paper's methods."""

from collections.abc import Iterator, Mapping
from typing import Any

from silonorm.core.small_cells import total
from silonorm.data.images.views import SPECIAL_KINDS
from silonorm.data.splits import SPLITS
from silonorm.reports import figures
from silonorm.reports.departures import credit, departure_sentences
from silonorm.reports.paper import threshold_sentence
from silonorm.reports.table import Table
from silonorm.tasks.settings import ranking_form

Record = Mapping[str, Any]

_OPTIMISERS = {"sgd": "SGD", "adamw": "AdamW"}
NORMS = {
    "batch": "batch normalisation",
    "reference": "batch normalisation by a fixed reference batch",
    "frozen": "frozen batch normalisation",
    "group": "group normalisation",
    "mix": "a mix of batch and group normalisation",
}
_BALANCE = {
    "prior": "In training, each site added the logarithms of its own class shares to the logits.",
    "sampling": "Classes were drawn equally often.",
    "weights": "The loss weighed the classes equally.",
}
_LOSSES = {
    "classification": "cross-entropy",
    "multilabel": "binary cross-entropy",
    "segmentation": "Dice and cross-entropy",
}
_HISTOGRAMS = "All figures were computed from histograms of the scores, which were added across sites."
_FIGURES = {
    "classification": _HISTOGRAMS,
    "multilabel": f"Unknown labels were left out of the loss and the figures. {_HISTOGRAMS}",
    "segmentation": "Dice, IoU and the 95% Hausdorff distance were computed on the preprocessed images whose "
    "true mask held the structure. A missed structure had a Dice of 0, and the image's diagonal as "
    "its distance.",
}
CASE_SCORES = {
    "breast": "Each breast was scored by the mean over its images.",
    "exam": "Each breast was scored by the mean over its images, and an exam by its more suspicious breast.",
}


def settings_table(summary: Record) -> Table | None:
    if not (setup := summary.get("setup")):
        return None
    rows = {"Model": setup["model"], "Normalisation": NORMS[setup["norm"]], "Input": _input(setup)}
    rows["Classes"] = ", ".join(summary["classes"])
    if evaluated := summary.get("evaluated"):
        rows["SHA-256 of the model's file"] = evaluated["sha256"]
    else:
        local = setup["local"]
        rows |= {
            "Starting weights": (setup["pretrained"] or {}).get("name", "random"),
            "Frozen": ", ".join(setup["freeze"]) or "nothing",
            "Method": summary["method"],
            "A round at a site": _round(local),
            "Optimiser": optimisers(setup),
            "Schedule": f"{local['schedule']}, with warm-up until round {local['warmup_rounds']}",
            "Loss": _LOSSES[summary["task"]] if isinstance(local["loss"], str) else local["loss"]["name"],
            "Augmentation": _named(local["augment"]),
            "Class balance": local["balance"],
            "Seed": str(summary["seed"]),
        }
    return Table("Model and settings", ["Setting", "Value"], [list(row) for row in rows.items()])


def methods_paragraph(summary: Record) -> str | None:
    if not summary.get("setup") or summary["status"] != "finished":
        return None
    making = _evaluation(summary) if "evaluated" in summary else _training(summary)
    return " ".join(filter(None, [*making, *_testing(summary)]))


def _evaluation(summary: Record) -> Iterator[str]:
    setup, sites = summary["setup"], list(summary["sites"].values())
    yield (
        f"A {setup['model']} network that had been trained by silonorm's method {summary['method']} was "
        f"tested with silonorm {summary['silonorm']} on "
        f"{_people(sites, 'test')} at {figures.counted(len(sites), 'site')}."
    )
    yield _preprocessing(setup)
    yield figures.server_view(summary)
    if summary["evaluated"]["lacks"]:
        yield "Each site first estimated the batch normalisation statistics on its own images."


def _training(summary: Record) -> Iterator[str]:
    setup, local, evaluation = summary["setup"], summary["setup"]["local"], summary["setup"]["evaluation"]
    sites = [site for site in summary["sites"].values() if not site.get("external")]
    start = f"pretrained weights ({setup['pretrained']['name']})" if setup["pretrained"] else "random weights"
    where = figures.counted(len(sites), "simulated site" if setup["simulated"] else "site")
    yield (
        f"A {setup['model']} network with {NORMS[setup['norm']]} was trained from {start} on the data of "
        f"{where}, by {credit(summary)}, with the method {summary['method']} of silonorm "
        f"{summary['silonorm']}."
    )
    yield from departure_sentences(summary)
    if setup["freeze"]:
        yield f"The weights of {', '.join(setup['freeze'])} were frozen."
    train, validation, test = (_people(sites, split) for split in SPLITS)
    yield f"There were {train} for training, {validation} for validation and {test} for testing."
    if setup.get("label_sheets"):
        yield from _selection(setup)
    yield _preprocessing(setup)
    yield (
        f"Training took {figures.counted(summary['rounds_completed'], 'round')} of {_round(local)} "
        f"at a site, with {optimisers(setup)} and a {local['schedule']} schedule."
    )
    if local["augment"] != "none":
        yield f"Training images were augmented ({_named(local['augment'])})."
    yield _BALANCE.get(local["balance"], "")
    yield figures.server_view(summary)
    if (privacy := summary["privacy"]) and privacy["epsilon"] is not None:
        yield (
            f"The training messages were differentially private for {privacy['protects']}, with "
            f"ε = {figures.rounded_up(privacy['epsilon']):g} and δ = {privacy['delta']:g}."
        )
    if summary.get("kept", evaluation["keep"]) == "best" and summary["validation"]:
        name = figures.METRIC_NAMES[ranking_form(evaluation["select_by"], [summary["validation"]])]
        yield f"The model of round {summary['selected_round']} had the best validation {name}, and was kept."
    else:
        yield "The model of the last round was kept."
    if summary["external"]:
        external = [site for site in summary["sites"].values() if site.get("external") and site["metrics"]]
        yield (
            f"It was also tested on {_people(external, 'test')} at "
            f"{figures.counted(len(external), 'external site')} that took no part in training."
        )


def _selection(setup: Record) -> Iterator[str]:
    evaluation = setup["evaluation"]
    if evaluation["split"] == "by_class":
        yield (
            "Where a site's sheet named no split, its patients were split at random, stratified by class for "
            "classes of fewer than 100 patients."
        )
    kept = evaluation["special_views"]
    if setup["images"] == "mammogram" and set(kept) != set(SPECIAL_KINDS):
        but = f", but for these kinds: {', '.join(kept)}" if kept else ""
        yield f"Views that screening does not take, such as those after a recall, were excluded{but}."


def _calibration(summary: Record) -> str:
    if not (recalibration := summary.get("recalibration")):
        return "The scores were not calibrated."
    if not recalibration["fitted"]:
        return (
            "The scores were corrected for the balancing of classes, but not calibrated on validation data."
        )
    has_finding = summary["threshold"] or summary.get("thresholds")
    kind = "logistic recalibration (Platt scaling)" if has_finding else "temperature scaling"
    return f"The scores were calibrated on the validation data, by {kind}."


def _testing(summary: Record) -> Iterator[str | None]:
    yield CASE_SCORES.get(summary["level"])
    if summary.get("task") != "segmentation":
        yield _calibration(summary)
    if own := sum(bool(site.get("recalibration")) for site in summary["sites"].values()):
        yield f"At {figures.counted(own, 'site')}, the site's own validation data calibrated its own model."
    if sentence := threshold_sentence(summary, "was"):
        yield f"{sentence} No test data had a part in that."
    yield _FIGURES[summary.get("task", "classification")]
    if replicates := summary["setup"]["evaluation"]["replicates"]:
        yield f"95% confidence intervals came from {replicates:,} Poisson bootstrap resamples of patients."


def _people(sites: list[Record], split: str) -> str:
    patients = total(site.get("patients", {}).get(split, 0) for site in sites)
    images = total(figures.images_in(site, split) for site in sites)
    # Without a patient column, each image stands for a patient.
    of = f" of {figures.counted(patients, 'patient')}" if patients not in (0, images) else ""
    return figures.counted(images, "image") + of


def _preprocessing(setup: Record) -> str:
    size = " × ".join(map(str, setup["image_shape"][1:]))
    if setup["images"] == "mammogram":
        return (
            f"Mammograms were cropped to the breast, turned to face one way, and fitted into {size} pixels."
        )
    if setup["images"] == "volume":
        spacing = " × ".join(f"{each:g}" for each in setup["spacing"])
        return (
            f"Volumes were resampled to {spacing} mm, trained on in patches of {size} voxels, "
            "and scored by sliding windows."
        )
    return f"The network's input had {size} pixels."


def _input(setup: Record) -> str:
    return " × ".join(map(str, setup["image_shape"])) + ", cropped to the breast" * (
        setup["images"] == "mammogram"
    )


def _round(local: Record) -> str:
    work = (
        figures.counted(local["steps"], "step")
        if local["steps"]
        else figures.counted(local["epochs"], "epoch")
    )
    return f"{work} in batches of {local['batch_size']}"


def optimisers(setup: Record) -> str:
    def one(recipe: Record) -> str:
        extras = {
            "momentum": recipe["kind"] == "sgd" and recipe["momentum"],
            "weight decay": recipe["weight_decay"],
        }
        extras["gradient norm at most"] = recipe["clip"]
        given = "".join(f", {name} {value:g}" for name, value in extras.items() if value)
        return f"{_OPTIMISERS[recipe['kind']]} (learning rate {recipe['lr']:g}{given})"

    server = setup["server_optimizer"]
    return one(setup["optimizer"]) + (f", {one(server)} at the server" if server else "")


def _named(choice: str | Record) -> str:
    return choice if isinstance(choice, str) else choice["name"]
