"""A site's part of `silonorm rehearse`: a few steps on its images, of which only the cost leaves."""

import resource
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import psutil
import torch

from silonorm.federation.messages import Trial
from silonorm.federation.site.resources import SiteResources
from silonorm.methods.setup import Setup
from silonorm.methods.workbench import Steps

# Steps are timed for about this long.
SECONDS = 2.0
MOST_STEPS = 20


def time_steps(resources: SiteResources) -> Trial:
    device, data, steps_a_round, step = resources.machine.device, resources.data, 0, 0.0
    if resources.study.trains(resources.name) and len(data.train):
        with resources.workbench(1) as bench:
            steps_a_round = len(bench.planned_batches())
        # The first use of a setup also loads kernels, asks for memory and draws the reference images.
        single = _with_steps(resources.setup, 1)
        count = round(SECONDS / min(_train(resources, single) for _ in range(2)))
        several = _with_steps(single, max(1, min(count, steps_a_round, MOST_STEPS)))
        step = min(_train(resources, several) for _ in range(2)) / (several.local.steps or 1)
    split = max(data.train, data.validation, data.test, key=len)
    # Volumes are scored whole, one at a time.
    sample = split.subset(
        np.arange(min(len(split), 1 if split.patches else resources.study.local.batch_size))
    )
    with resources.workbench(1, protected=False) as bench:
        scoring = min(_timed(lambda: bench.predictions(sample), device) for _ in range(2))
    if device.type == "cuda":
        used, memory = torch.cuda.max_memory_reserved(device), torch.cuda.mem_get_info(device)[1]
    else:
        used, memory = (
            1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            psutil.virtual_memory().total,
        )
    return Trial(
        step_seconds=step,
        steps_a_round=steps_a_round,
        seconds_to_score_an_image=scoring / len(sample),
        memory_used=used,
        memory=memory,
    )


def _train(resources: SiteResources, setup: Setup) -> float:
    with resources.workbench(1) as bench:
        bench.setup = setup
        return _timed(lambda: bench.train(Steps()), resources.machine.device)


def _with_steps(setup: Setup, steps: int) -> Setup:
    return replace(setup, local=setup.local.model_copy(update={"steps": steps, "epochs": None}))


def _timed(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
