"""How a run was made: as a table of settings, and as a paragraph for a paper's methods."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from silonorm.data.images.settings import SPECIAL_KINDS
from silonorm.data.splits import SPLITS
from silonorm.methods import fixbn
from silonorm.methods.fbn import POOLED_MOMENTS_CLIP
from silonorm.privacy.small_cells import total
from silonorm.reports import figures
from silonorm.reports.figures import Table
from silonorm.reports.tables import threshold_sentence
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


# Where the method that ran departs from its paper, so that a methods section credits the right algorithm.
#
# Each entry follows the method's own file in `silonorm.methods`, and docs/methods.md.


Summary = Mapping[str, Any]

_PUBLISHED = {
    "bn_scaffold": "BN-SCAFFOLD (Quintana et al. 2024)",
    "scaffold": "SCAFFOLD (Karimireddy et al. 2020)",
    "fedavg": "FedAvg (McMahan et al. 2017)",
    "fixbn": "FixBN (Zhong et al. 2023)",
    "fbn": "FBN (Guerraoui et al. 2024)",
    "hybrid_bn": "Hybrid BN (Chen et al. 2025)",
    "fedtan": "FedTAN (Wang et al. 2023)",
    "fedmix": "FedMix (Marcellino, Villani and Bonelli)",
    "fedadp": "FedAdp (Marcellino, Villani and Bonelli)",
    "silobn": "SiloBN (Andreux et al. 2020)",
    "fedbn": "FedBN (Li et al. 2021)",
    "fedper": "FedPer (Arivazhagan et al. 2019)",
    "lg_fedavg": "LG-FedAvg (Liang et al. 2020)",
    "fedbps": "FedBPS (arXiv 2402.16091)",
    "fedgkt": "FedGKT (He et al. 2020)",
}
_OURS = {
    "lockstep": "silonorm's own lockstep method, in which one optimiser steps on the weighted mean of one "
    "batch's gradient from each site",
    "centralized": "training on the pooled images, without federation",
    "local_only": "training at each site alone, without federation",
}
# We have not compared these with their papers line by line.
_OUR_READING = ("bn_scaffold", "fedbps", "fbn", "hybrid_bn")
_NORMALISERS = {
    "reference": "batch statistics came from a fixed batch of synthetic images (silonorm's reference "
    "normalisation, after Salimans et al. 2016)",
    "frozen": "the statistics of batch normalisation were frozen",
    "group": "batch normalisation was replaced by group normalisation",
    "mix": "batch normalisation was replaced by a mix of batch and group normalisation, as in FedMix",
}
_CORRECTIONS = {
    "renormalised": "the published additive correction of the batch statistics was replaced by silonorm's "
    "renormalised one, which shifts and rescales the normalised values",
    "pooled": "the published additive correction of the batch statistics was replaced by silonorm's pooled "
    "one, which renormalises the forward pass and uses all sites' gradient sums in the backward pass",
}
_PERSONAL = {
    "statistics": "the running statistics of batch normalisation stayed at each site, as in SiloBN",
    "batch_norm": "the batch normalisation layers stayed at each site, as in FedBN",
    "head": "the classifier stayed at each site, as in FedPer",
}


def credit(summary: Summary) -> str:
    """Completes "it was trained by …"."""
    name = _algorithm(summary)
    if name not in _PUBLISHED:
        return _OURS.get(name, f"the plug-in method {name}")
    return f"a variant of {_PUBLISHED[name]}" if departures(summary) else _PUBLISHED[name]


def departure_sentences(summary: Summary) -> Iterator[str]:
    name = _algorithm(summary)
    if name in _OUR_READING:
        yield "The implementation is silonorm's own reading of the paper."
    if found := departures(summary):
        opening = "It departed from the published method as follows: " if name in _PUBLISHED else "In it, "
        yield f"{opening}{'; '.join(found)}."


def _algorithm(summary: Summary) -> str:
    return "scaffold" if summary["settings"].get("correction") == "none" else summary["method"]


def departures(summary: Summary) -> list[str]:
    name, setup = _algorithm(summary), summary["setup"]
    found = [*_OF_METHOD[name](summary)] if name in _OF_METHOD else []
    if setup["norm"] in _NORMALISERS and name not in ("fedmix", "fedadp"):
        found.append(_NORMALISERS[setup["norm"]])
    if name == "lockstep" and setup["norm"] in ("batch", "mix"):
        found.append(f"the sites pooled their batch statistics as in {_PUBLISHED['fedtan']}")
    if setup["compression"]:
        found.append(f"gradients were compressed to rank {setup['compression']} (after Vogels et al. 2019)")
    if name not in _PUBLISHED:
        return found
    if setup["optimizer"]["kind"] != "sgd":
        found.append("the sites stepped with AdamW")
    if setup["server_optimizer"]:
        found.append("the server applied the sites' mean change with an optimiser (after Reddi et al. 2021)")
    if clip := setup["optimizer"]["clip"]:
        corrected = " after the correction" if "scaffold" in name else ""
        found.append(f"each gradient was clipped to a norm of {clip:g}{corrected}")
    elif name in ("fbn", "hybrid_bn"):
        found.append(f"each gradient was clipped to a norm of {POOLED_MOMENTS_CLIP:g}")
    elif name == "fixbn":
        found.append(f"after the switch each gradient was clipped to a norm of {fixbn.CLIP:g}")
    if setup["local"]["balance"] == "prior":
        found.append("each site's logits were adjusted by its class shares (after Menon et al. 2021)")
    if summary["privacy"]:
        found.append("what the sites sent was bounded, and any noise added, for privacy")
    return found


def _scaffold(summary: Summary) -> Iterator[str]:
    settings, setup = summary["settings"], summary["setup"]
    if correction := _CORRECTIONS.get(settings.get("correction")):
        yield correction
    rate_varies = setup["local"]["schedule"] != "constant" or setup["local"]["warmup_rounds"]
    if settings["option"] == "II" and (setup["optimizer"]["momentum"] or rate_varies):
        yield (
            "the control variates of option II divided the model's change by the distance that a constant "
            "gradient would have moved a weight, in place of steps times learning rate"
        )
    is_partial = summary["absences"] or setup.get("participation", 1) < 1
    if _algorithm(summary) == "bn_scaffold" and is_partial:
        yield "a site used plain batch normalisation until it had taken part in a round"
    if personal := _PERSONAL.get(settings.get("personal")):
        yield personal


def _fbn(summary: Summary) -> Iterator[str]:
    if summary["setup"]["local"]["steps"] != 1:
        yield "a round had several local steps, where the paper takes one"
    yield (
        "the global statistics followed the pooled ones at a rate of "
        f"{summary['settings']['statistics_rate']:g}, without Bessel's correction"
    )


def _hybrid_bn(summary: Summary) -> Iterator[str]:
    settings = summary["settings"]
    if settings["samples"]:
        yield f"a site measured its statistics on at most {settings['samples']:,} images"
    if settings["statistics_rate"] != 1:
        yield f"the global statistics followed the pooled ones at a rate of {settings['statistics_rate']:g}"
    yield "the statistics were not measured again after the last round"


def _fedmix(summary: Summary) -> Iterator[str]:
    alpha = summary["setup"].get("alpha", "auto")
    if alpha == "learn":
        yield "each layer learnt its own mix of the two normalisations"
    elif alpha == "auto" and summary["method"] == "fedadp":
        yield "the model was scored with each normalisation weighted by its share of the training"


def _fedbps(summary: Summary) -> Iterator[str]:
    settings = summary["settings"]
    if settings["share"] == "auto":
        yield "the share of personal weights was chosen in each round by the sites' validation loss"
    if settings["samples"]:
        yield f"a site estimated its Fisher information on at most {settings['samples']:,} images"
    is_local = settings["statistics"] == "local" or (
        settings["statistics"] == "auto" and settings["share"] != 0
    )
    if summary["setup"]["norm"] in ("batch", "mix"):
        yield f"the running statistics {'stayed at each site' if is_local else 'were averaged'}"


_OF_METHOD: dict[str, Callable[[Summary], Iterator[str] | list[str]]] = {
    "scaffold": _scaffold,
    "bn_scaffold": _scaffold,
    "fbn": _fbn,
    "hybrid_bn": _hybrid_bn,
    "fedmix": _fedmix,
    "fedadp": _fedmix,
    "fedbps": _fedbps,
    "lg_fedavg": lambda _: ["there was no preliminary phase of FedAvg"],
    "fedgkt": lambda _: ["the server trained on the sites' features chunk by chunk, and never held them all"],
}
