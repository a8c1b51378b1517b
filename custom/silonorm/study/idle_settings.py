"""Settings that a study gives and that would do nothing. They are said before training, and stop nothing."""

from silonorm.study.schema import Study
from silonorm.training.settings import LocalSettings, ServerSettings


def idle_settings(study: Study) -> list[str]:
    idle = _of_optimiser(study) | _of_model(study) | _of_privacy(study) if study.rounds else {}
    return [f"{key} has no effect: {reason}." for key, reason in idle.items()]


def _of_privacy(study: Study) -> dict[str, str]:
    privacy, idle = study.privacy, {}
    if privacy and privacy.secure and not study.secure:
        idle["privacy.secure"] = f"{study.method.name} trains in one place"
    elif privacy and privacy.colluders and not study.shares_noise:
        idle["privacy.colluders"] = (
            "sites share the noise only in secure lockstep, with unit image or patient"
        )
    return idle


def _of_optimiser(study: Study) -> dict[str, str]:
    local, method, idle = study.local, study.method.name, {}
    if study.loaded_method.plan().one_optimizer:
        default, wanted, used = LocalSettings(), local.recipe, study.optimizer
        for key in ("lr", "momentum", "weight_decay"):
            is_overruled = getattr(wanted, key) != getattr(used, key)
            if is_overruled and getattr(local, key) != getattr(default, key):
                idle[f"local.{key}"] = f"{method} has one optimiser, and `server:` sets its {key}"
    elif local.steps == 1 and local.momentum:
        remedy = "" if study.server != ServerSettings() else ". Use server.momentum"
        idle["local.momentum"] = f"a site's momentum starts at zero in each round, which has one step{remedy}"
    if local.schedule != "constant" and local.warmup_rounds >= study.rounds:
        idle["local.schedule"] = f"all {study.rounds} rounds lie within local.warmup_rounds"
    return idle


def _of_model(study: Study) -> dict[str, str]:
    model, idle = study.model, {}
    if model.groups != type(model)().groups and model.norm not in ("group", "mix"):
        idle["model.groups"] = f"model.norm is {model.norm}"
    if model.reference_images and model.norm != "reference":
        idle["model.reference_images"] = f"model.norm is {model.norm}"
    if model.norm == "frozen" and not model.pretrained:
        idle["BN"] = "model.norm is frozen, and without model.pretrained the statistics stay at 0 and 1"
    return idle
