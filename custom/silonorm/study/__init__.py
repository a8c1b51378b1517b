"""The study file, and every choice that follows from it."""

from silonorm.study.file import ChangedStudy, load_study, resumed, resumed_from, write_study
from silonorm.study.resolve import ResolvedStudy, resolve
from silonorm.study.schema import Study

__all__ = ["ChangedStudy", "ResolvedStudy", "Study"]
__all__ += ["load_study", "resolve", "resumed", "resumed_from", "write_study"]
