"""What the sites said of themselves before round 1: whether they agree, and how much each one counts."""

from collections.abc import Callable, Mapping, Sequence

from silonorm.core.errors import ConfigError
from silonorm.federation.protocol.messages import Ready
from silonorm.privacy.settings import SMALLEST_COHORT
from silonorm.study import Study
from silonorm.study.preflight import prior_problems, size_problems

_MUST_AGREE: dict[str, tuple[Callable[[Ready], object], str]] = {
    "classes": (
        lambda site: site.classes,
        "List the classes in the study, and map to them in each site file.",
    ),
    "preprocessing": (
        lambda site: (site.images.model_dump(mode="json"), site.image_shape),
        "Set images.kind, images.size and images.channels in the study, and for volumes images.window.",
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
    if problems:
        raise ConfigError(problems)


def external_sites(study: Study, roster: Mapping[str, Ready]) -> list[str]:
    """Those that only test: the study says so, or they hold nothing else. The others must have enough."""
    sizes = {name: site.size("train") for name, site in roster.items()}
    unlisted = [] if study.simulate else [name for name in study.training_sites if sizes.get(name) == 0]
    external = [name for name in roster if name in (*study.test_sites, *unlisted)]
    # With nobody to set them apart from, they are the study.
    external = [] if len(external) == len(roster) else external
    if not study.rounds:
        return external
    problems = size_problems({name: size for name, size in sizes.items() if name not in external})
    members = [site for name, site in roster.items() if name not in external]
    problems = problems or prior_problems(
        study, [site.class_counts["train"] for site in members], members[0].classes
    )
    too_few = study.secure and len(members) < SMALLEST_COHORT
    if external and unlisted and (too_few or study.federation.participation < 1):
        problems.append(
            f"{', '.join(unlisted)} holds only test data, which leaves fewer sites to a round than the study "
            "was planned for. List it under test_sites."
        )
    if problems:
        raise ConfigError(problems)
    return external


def changed_sites(before: Mapping[str, Ready], now: Mapping[str, Ready]) -> list[str]:
    """A checkpoint of format 1 has only the class counts to tell by."""
    return [
        site
        for site, ready in now.items()
        if ready.class_counts != before[site].class_counts or before[site].data not in (None, ready.data)
    ]


def site_weights(study: Study, roster: Mapping[str, Ready], external: Sequence[str]) -> dict[str, float]:
    """p_i"""
    by_samples = study.federation.weights == "samples" and study.rounds
    names = [name for name in study.trainers if name not in external]
    sizes = {name: roster[name].size("train") if by_samples else 1 for name in names}
    total = sum(sizes.values())
    return {name: size / total for name, size in sizes.items()}
