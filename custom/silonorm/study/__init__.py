"""The typed study file."""

from silonorm.study.file import load_study, write_study
from silonorm.study.schema import Study

__all__ = ["Study", "load_study", "write_study"]
