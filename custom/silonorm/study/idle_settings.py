"""What is said before training: whether the server sees single sites, and settings that would do nothing."""

from silonorm.study.schema import Study


def idle_settings(study: Study) -> list[str]:
    if not study.rounds:
        return []
    return _exposure(study) + [f"{key} has no effect: {reason}." for key, reason in _idle(study).items()]


def _exposure(study: Study) -> list[str]:
    if study.simulate or study.secure or not (leaving := study.loaded_method.plan().leaving):
        return []
    reason = study.obstacle_to_secure_sums(study.loaded_method) or "the study has privacy.secure: false"
    sent = "; ".join(each.what for each in leaving)
    return [f"Secure aggregation is off, because {reason}. The server will see each site's update: {sent}."]


def _idle(study: Study) -> dict[str, str]:
    local, model = study.local, study.model
    idle = dict.fromkeys(study.overruled, f"{study.method.name} has one optimiser, which `server:` states")
    if local.steps == 1 and local.momentum and not study.loaded_method.plan().one_optimizer:
        idle["local.momentum"] = "a site's momentum starts at zero in each round, which has one step"
    if local.schedule != "constant" and local.warmup_rounds >= study.rounds:
        idle["local.schedule"] = f"all {study.rounds} rounds lie within local.warmup_rounds"
    if model.groups != type(model)().groups and model.norm not in ("group", "mix"):
        idle["model.groups"] = f"model.norm is {model.norm}"
    if model.reference_images and model.norm != "reference":
        idle["model.reference_images"] = f"model.norm is {model.norm}"
    if model.norm == "frozen" and not model.is_pretrained:
        idle["BN"] = "model.norm is frozen, and without model.pretrained the statistics stay at 0 and 1"
    if study.privacy and study.privacy.secure and not study.secure:
        idle["privacy.secure"] = f"{study.method.name} trains in one place"
    return idle
