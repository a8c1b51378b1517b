"""The typed study file."""

from silonorm.study.file import ChangedStudy, load_study, resumed, resumed_from, write_study
from silonorm.study.schema import Study

__all__ = ["ChangedStudy", "Study", "load_study", "resumed", "resumed_from", "write_study"]
