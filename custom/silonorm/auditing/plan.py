"""Which settings an audit tries, and what each of them needs: the site's data and the starting weights."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from silonorm.artifacts.model import WEIGHTS_FILE
from silonorm.auditing.findings import Finding
from silonorm.core.errors import ConfigError
from silonorm.core.plugins import is_plugin
from silonorm.core.tensors import Tensors
from silonorm.data.site_file import SiteFile, read_site_file
from silonorm.federation.server.checkpoint import has_checkpoint, load_checkpoint
from silonorm.federation.site.permission import require_permission
from silonorm.federation.site.resources import SharedResources, SiteResources, gather_resources
from silonorm.methods import METHODS, Method
from silonorm.methods.plan import Kind
from silonorm.nn.roles import copy_tensors
from silonorm.study import Study, load_study
from silonorm.study.networks import initial_network
from silonorm.study.preflight import settings_problems
from silonorm.study.site_files import find_site_file

_ONE_STEP = ["local.steps=1"]
_ONE_IMAGE = [*_ONE_STEP, "local.batch_size=1"]


def plan(
    path: Path | str | None,
    overrides: Sequence[str],
    compare: Iterable[Sequence[str]] | None,
    site_file: SiteFile | None,
) -> list[tuple[Study, Finding]]:
    """The study's own settings, then those to compare with, each with a finding to fill in.

    None compares with the usual ones.
    """

    def setting(title: str, changes: Sequence[str]) -> tuple[Study, Finding]:
        study = load_study(path, [*overrides, *changes])
        if site_file:
            require_permission(study, site_file.policy, simulated=True)
        problems = settings_problems(study)
        if sent := study.loaded_method.plan().first_of(Kind.PER_IMAGE, Kind.IMAGES):
            problems.append(
                f"method {study.method.name} sends {sent.what}. There is no update to attack: "
                "treat the images as disclosed."
            )
        if problems:
            raise ConfigError(problems)
        return study, Finding(title, list(changes), study.method.name)

    settings = [setting("The study's settings", [])]
    if compare is not None:
        return settings + [setting(" ".join(changes), changes) for changes in compare]
    for title, changes in _usual_comparisons(settings[0][0]).items():
        # Noise for a method that cannot take it, say.
        with suppress(ConfigError):
            study, finding = setting(title, changes)
            if all(study.identity() != earlier.identity() for earlier, _ in settings):
                settings.append((study, finding))
    return settings


def _usual_comparisons(study: Study) -> dict[str, list[str]]:
    """Statistics and noise are varied on one image, since an attack that fails anyway shows no effect."""
    comparisons = {"One step": _ONE_STEP, "One step, one image": _ONE_IMAGE}
    if study.model.norm == "batch":
        local = study.method.name in ("silobn", "fedbn")
        title, method = ("shared", "fedavg") if local else ("local", "silobn")
        comparisons[f"One image, {title} statistics"] = [*_ONE_IMAGE, f"method.name={method}"]
    if study.secure:
        unmasked = ["privacy.secure=false", "privacy.hide_counts=false"]
        comparisons["One site's update, without masks"] = unmasked
    else:
        comparisons["One image a site, secure sum"] = [*_ONE_IMAGE, "privacy.secure=true"]
    if study.noise or study.secure:
        return comparisons | {"One image, no protection": [*_ONE_IMAGE, "privacy={secure: false}"]}
    # Noise on the whole update leaves the method and the network as they are.
    with_noise = ["privacy.noise_multiplier=1", "privacy.unit=site"]
    return comparisons | {"One image, with noise": [*_ONE_IMAGE, *with_noise]}


def choose_site(study: Study, name: str | None, site_file: Path | None) -> tuple[str, SiteFile | None]:
    if study.task != "classification":
        raise ConfigError(f"The audit is for task classification, not {study.task}.")
    names = study.training_sites or study.site_names
    if name is None and site_file and site_file.stem in names:
        name = site_file.stem
    if name is not None and name not in names:
        raise ConfigError(f"--site: the study has no site {name!r}. It has {', '.join(names[:20])}.")
    name = name or names[0]
    if study.simulate:
        if site_file:
            raise ConfigError("--site-file goes with a study that has `sites:`; this one simulates its own.")
        return name, None
    path = site_file or find_site_file(name)
    if not path.exists():
        raise ConfigError(f"{name} has no site file at {path}. Give yours with --site-file.")
    described = read_site_file(path)
    # Nothing is sent, so the audit may try what the site would refuse. It still imports only allowed code.
    allowed = described.policy
    methods = (*METHODS, *(allowed.methods or ()))
    datasets = allowed.datasets if is_plugin(study.dataset) else None
    policy = allowed.model_copy(
        update={"privacy": None, "secure": None, "methods": methods, "datasets": datasets}
    )
    return name, described.model_copy(update={"policy": policy})


def prepare(
    study: Study, name: str, site_file: SiteFile | None, weights: Path | None
) -> tuple[SiteResources, Tensors]:
    if study.compression:
        raise ConfigError(
            "The attack does not model `compression:`, and would understate the leak. Audit with --set "
            "compression=null: factors follow from the whole gradients."
        )
    resources = gather_resources(study, name, site_file, True, SharedResources(study))
    setup = resources.setup
    if len(setup.image_shape) != 3:
        raise ConfigError(f"The audit takes 2-D images, and these are {len(setup.image_shape) - 1}-D.")
    if weights is None:
        return resources, copy_tensors(initial_network(study, setup.classes, setup.image_shape)[0])
    # A checkpoint takes the place of any pretrained weights, and is loaded below.
    file = None
    if not has_checkpoint(weights):
        file = weights / WEIGHTS_FILE if weights.is_dir() else weights
        if not file.is_file():
            raise ConfigError(f"--weights: {file} does not exist. Give a run's folder, or a weights file.")
    # The weights are taken as they are, at the study's scaling.
    as_given = setup.model.model_copy(update={"pretrained": file, "rescale": False})
    started = study.model_copy(update={"model": as_given})
    network = initial_network(started, setup.classes, setup.image_shape)[0]
    if file is None:
        try:
            network.load_state_dict(load_checkpoint(weights, Method()).state.model)
        except RuntimeError as error:
            raise ConfigError(f"--weights: the checkpoint in {weights} is of another model.") from error
    return resources, copy_tensors(network)


def describe_weights(study: Study, weights: Path | None) -> str:
    if weights is not None:
        return f"the checkpoint of {weights.resolve().name}" if has_checkpoint(weights) else weights.name
    pretrained = study.model.pretrained
    return "initial" if pretrained is None else f"pretrained ({Path(pretrained).name})"
