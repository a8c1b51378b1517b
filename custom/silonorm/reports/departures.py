"""Where the method that ran departs from its paper, so that a methods section credits the right algorithm.

Each entry follows the method's own file in `silonorm.methods`, and docs/methods.md.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from silonorm.methods import fixbn
from silonorm.methods.parts import pooled_moments

Record = Mapping[str, Any]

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


def credit(summary: Record) -> str:
    """Completes "it was trained by …"."""
    name = _algorithm(summary)
    if name not in _PUBLISHED:
        return _OURS.get(name, f"the plug-in method {name}")
    return f"a variant of {_PUBLISHED[name]}" if departures(summary) else _PUBLISHED[name]


def departure_sentences(summary: Record) -> Iterator[str]:
    name = _algorithm(summary)
    if name in _OUR_READING:
        yield "The implementation is silonorm's own reading of the paper."
    if found := departures(summary):
        opening = "It departed from the published method as follows: " if name in _PUBLISHED else "In it, "
        yield f"{opening}{'; '.join(found)}."


def _algorithm(summary: Record) -> str:
    return "scaffold" if summary["settings"].get("correction") == "none" else summary["method"]


def departures(summary: Record) -> list[str]:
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
        found.append(f"each gradient was clipped to a norm of {pooled_moments.CLIP:g}")
    elif name == "fixbn":
        found.append(f"after the switch each gradient was clipped to a norm of {fixbn.CLIP:g}")
    if setup["local"]["balance"] == "prior":
        found.append("each site's logits were adjusted by its class shares (after Menon et al. 2021)")
    if summary["privacy"]:
        found.append("what the sites sent was bounded, and any noise added, for privacy")
    return found


def _scaffold(summary: Record) -> Iterator[str]:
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


def _fbn(summary: Record) -> Iterator[str]:
    if summary["setup"]["local"]["steps"] != 1:
        yield "a round had several local steps, where the paper takes one"
    yield (
        "the global statistics followed the pooled ones at a rate of "
        f"{summary['settings']['statistics_rate']:g}, without Bessel's correction"
    )


def _hybrid_bn(summary: Record) -> Iterator[str]:
    settings = summary["settings"]
    if settings["samples"]:
        yield f"a site measured its statistics on at most {settings['samples']:,} images"
    if settings["statistics_rate"] != 1:
        yield f"the global statistics followed the pooled ones at a rate of {settings['statistics_rate']:g}"
    yield "the statistics were not measured again after the last round"


def _fedmix(summary: Record) -> Iterator[str]:
    alpha = summary["setup"].get("alpha", "auto")
    if alpha == "learn":
        yield "each layer learnt its own mix of the two normalisations"
    elif alpha == "auto" and summary["method"] == "fedadp":
        yield "the model was scored with each normalisation weighted by its share of the training"


def _fedbps(summary: Record) -> Iterator[str]:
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


_OF_METHOD: dict[str, Callable[[Record], Iterator[str] | list[str]]] = {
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
