"""What the sites said of themselves before round 1: whether they agree, and how much each one counts."""

from collections.abc import Callable, Mapping

from silonorm.core.errors import ConfigError
from silonorm.federation.protocol.messages import Ready
from silonorm.study import Study
from silonorm.study.preflight import size_problems

_MUST_AGREE: dict[str, tuple[Callable[[Ready], object], str]] = {
    "classes": (
        lambda site: site.classes,
        "List the classes in the study, and map to them in each site file.",
    ),
    "preprocessing": (
        lambda site: (site.images.model_dump(mode="json"), site.image_shape),
        "Set images.kind, images.size and images.channels in the study.",
    ),
    "model's tensor shapes": (lambda site: site.model_layout, "Install the same model code at every site."),
}


def require_agreement(roster: Mapping[str, Ready]) -> None:
    (first_name, first), *others = roster.items()
    problems = []
    for subject, (value_of, remedy) in _MUST_AGREE.items():
        problems += [
            f"{name} and {first_name} differ in their {subject}: "
            f"{value_of(site)} against {value_of(first)}. {remedy}"
            for name, site in others
            if value_of(site) != value_of(first)
        ]
        if problems:
            # The later subjects follow from the earlier ones.
            break
    problems += size_problems({name: sum(site.class_counts["train"]) for name, site in roster.items()})
    if problems:
        raise ConfigError(problems)


def changed_sites(before: Mapping[str, Ready], now: Mapping[str, Ready]) -> list[str]:
    """A checkpoint of format 1 has only the class counts to tell by."""
    return [
        site
        for site, ready in now.items()
        if ready.class_counts != before[site].class_counts or before[site].data not in (None, ready.data)
    ]


def site_weights(study: Study, roster: Mapping[str, Ready]) -> dict[str, float]:
    """p_i"""
    by_samples = study.federation.weights == "samples"
    sizes = {name: sum(roster[name].class_counts["train"]) if by_samples else 1 for name in study.trainers}
    total = sum(sizes.values())
    return {name: size / total for name, size in sizes.items()}
