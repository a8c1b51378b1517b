from silonorm.tasks.metrics import ALL_METRICS as ALL_METRICS  # ALIAS
from silonorm.tasks.metrics import METRIC_NAMES as METRIC_NAMES  # ALIAS
from silonorm.tasks.metrics import METRICS as METRICS  # ALIAS
from silonorm.tasks.metrics import SEGMENTATION_METRICS as SEGMENTATION_METRICS  # ALIAS
from silonorm.tasks.metrics import WITHIN_SITE as WITHIN_SITE  # ALIAS
from silonorm.tasks.metrics import EvaluationSettings as EvaluationSettings  # ALIAS
from silonorm.tasks.metrics import pooled_form as pooled_form  # ALIAS
from silonorm.tasks.metrics import ranking_form as ranking_form  # ALIAS
