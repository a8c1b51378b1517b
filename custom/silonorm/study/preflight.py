"""Find all that is wrong with a study before any training."""

from silonorm.core.errors import ConfigError, DataError
from silonorm.data.simulation.sites import simulate_sites
from silonorm.data.simulation.sources import load_data_set
from silonorm.federation.server.roster import size_problems
from silonorm.federation.site.protection import network_problems, protection_problems
from silonorm.study import Study
from silonorm.study.networks import initial_network

# For a real study's model, whose images the coordinator never sees.
_STAND_IN_SIDE = 64


def check_study(study: Study) -> None:
    problems = settings_problems(study)
    classes = study.classes or ("0", "1")
    shape: tuple[int, ...] = (study.images.channels or 1, _STAND_IN_SIDE, _STAND_IN_SIDE)
    try:
        if study.simulate:
            data = load_data_set(study.simulate.data, study.images, study.classes)
            classes, shape = data.classes, data.image_shape
            problems += _partition_problems(study)
        if study.simulate or study.classes:
            study.evaluation.positive_index(classes)
    except (ConfigError, DataError) as error:
        problems += getattr(error, "problems", [str(error)])
        known = False
    else:
        known = study.simulate is not None
    # A user's module may take only the real images, which a stand-in would wrongly refuse.
    if known or study.model.is_built_in:
        try:
            problems += network_problems(study, *initial_network(study, len(classes), shape))
        except ConfigError as error:
            problems += error.problems
    if problems:
        raise ConfigError(problems)


def settings_problems(study: Study) -> list[str]:
    """Settings that are each valid but do not go together."""
    method, problems = study.method, protection_problems(study)
    if study.local.optimizer != "sgd" and method.needs_sgd_because:
        problems.append(
            f"method {method.name} needs local.optimizer: sgd, because {method.needs_sgd_because}."
        )
    if method.pools_data and not study.simulate:
        problems.append(
            f"method {method.name} pools the sites' images, so it needs `simulate:` and not `sites:`."
        )
    if (minimum := study.federation.min_sites or 0) > study.sites_per_round:
        problems.append(
            f"federation.min_sites is {minimum}, but a round has only {study.sites_per_round} sites."
        )
    return problems


def _partition_problems(study: Study) -> list[str]:
    assert study.simulate
    try:
        sites = simulate_sites(study.simulate, study.images, study.classes, study.seed).sites
    except ConfigError as error:
        return error.problems
    return size_problems({name: len(site.train) for name, site in sites.items()})
