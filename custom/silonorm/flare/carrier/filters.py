"""FLARE's filters run last, so they may not change an update that is masked, or that variates follow."""

import numpy as np
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.fl_constant import FilterKey, FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.utils.task_utils import get_filters

from silonorm.core.errors import ConfigError
from silonorm.study import Study

_PROBE = "model_change/probe"


def refuse_filters_that_break_sums(study: Study, fl_ctx: FLContext) -> None:
    """Try each of the site's and the job's result filters on a made-up update, before any training."""
    method = study.loaded_method
    if not (method.plan().has_variates or study.secure):
        return
    job_filters = fl_ctx.get_prop(FLContextKey.RUNNER).task_result_filters
    # From 1e-6 to 1e3, in both signs, so that clipping, rounding and thresholds all show.
    probe = (np.logspace(-6, 3, 1000) * np.resize([1, -1], 1000)).astype(np.float32)
    for result_filter in get_filters("task_result_filters", fl_ctx, job_filters, "train", FilterKey.OUT):
        filtered = result_filter.process(
            DXO(DataKind.WEIGHT_DIFF, {_PROBE: probe.copy()}).to_shareable(), fl_ctx
        )
        if not np.array_equal(from_shareable(filtered).data.get(_PROBE), probe):
            broken, other = (
                ("masks of privacy.secure", ", or set privacy.secure: false")
                if study.secure
                else (f"control variates of {method.name}", ", or a method without variates")
            )
            raise ConfigError(
                f"its FLARE filter {type(result_filter).__name__} changes updates, which would break the "
                f"{broken}. Use the study's `privacy:` settings in its place{other}"
            )
