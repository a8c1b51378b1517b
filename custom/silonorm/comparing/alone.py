"""A real study as each site would run it without the others."""

import math

from silonorm.core.settings import validate
from silonorm.study import Study

# Steps between two messages, so that a round stays well within its timeout.
_MOST_STEPS = 50


def alone(study: Study) -> Study:
    """The same network, batches, optimiser and schedule, so that a difference is due to joining alone."""
    plan, content = study.loaded_method.plan(), study.model_dump()
    content |= {"sites": study.training_sites, "test_sites": (), "compression": None}
    content["method"] = {"name": "local_only", "one_optimizer": plan.one_optimizer}
    if not plan.one_optimizer:
        content["server"] = {}
    if plan.one_step:
        # Nothing is exchanged, so the steps can go in fewer rounds.
        common = math.gcd(study.rounds, study.local.warmup_rounds, study.evaluation.every)
        steps = max(each for each in range(1, _MOST_STEPS + 1) if common % each == 0)
        content["rounds"] //= steps
        content["local"] |= {"steps": steps, "warmup_rounds": study.local.warmup_rounds // steps}
        content["evaluation"]["every"] //= steps
    return validate(Study, content, None, "the sites' own study").stating(study.stated)
