"""A site's column of a paper's first table."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt

# See `silonorm.core.small_cells`.
Cell = NonNegativeInt | Literal["few", "hidden"]


class SiteCohort(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    min_cell: int
    patients: Cell
    # None where neither sheet nor headers name any. Each patient then counts as one exam.
    exams: Cell | None
    images: Cell
    # Patients by split.
    splits: dict[str, Cell]
    # Exams by class, and by the values of each characteristic that the site gives.
    classes: dict[str, Cell]
    characteristics: dict[str, dict[str, Cell]]
    # The mean and standard deviation over exams.
    age: tuple[float, float] | None
