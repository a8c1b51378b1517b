"""Hold a study against a site's policy, before the site reads any image or imports any model."""

from silonorm.core.errors import ConfigError
from silonorm.privacy.policy import SitePolicy
from silonorm.study import Study


def require_permission(study: Study, policy: SitePolicy, *, simulated: bool) -> None:
    """`simulated` means that the site runs on the researcher's own machine."""
    problems = []
    if study.simulate and study.simulate.data.kind != "digits" and not simulated:
        problems.append("a real site reads only the data in its own site file, so the study needs `sites:`.")
    if policy.datasets is not None and study.dataset not in policy.datasets:
        problems.append(f"its policy does not allow the data set {study.dataset!r} (policy.datasets).")
    if policy.methods is None and study.method.sends_per_image_values:
        problems.append(
            f"method {study.method.name} sends values of single images, so policy.methods in the site file "
            "must list it."
        )
    elif policy.methods is not None and study.method.name not in policy.methods:
        problems.append(f"its policy does not allow the method {study.method.name} (policy.methods).")
    allowed = study.model.is_built_in if policy.models is None else study.model.name in policy.models
    if not allowed:
        problems.append(f"its policy does not allow the model {study.model.name} (policy.models).")
    elif study.model.is_built_in and (extra := set(study.model.arguments) - _PLAIN_ARGUMENTS):
        # torchvision's `weights` argument, for one, would make the site download a file.
        problems.append(f"a site does not take model.arguments.{min(extra)} for a built-in model.")
    if policy.privacy:
        problems += policy.privacy.problems(study.privacy)
    if problems:
        raise ConfigError(problems)


_PLAIN_ARGUMENTS = {"width", "zero_init_residual", "drop_rate", "memory_efficient"}
