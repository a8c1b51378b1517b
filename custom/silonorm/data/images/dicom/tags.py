"""A tag's values as writers really store them. An empty tag, which anonymisers leave, is an absent one."""

import math

from pydicom import Dataset


def texts(dataset: Dataset, keyword: str) -> list[str]:
    if keyword not in dataset or dataset[keyword].is_empty:
        return []
    element = dataset[keyword]
    return [str(value).strip().upper() for value in (element.value if element.VM > 1 else [element.value])]


def text(dataset: Dataset, keyword: str) -> str:
    return "\\".join(texts(dataset, keyword))


def numbers(dataset: Dataset, keyword: str) -> list[float]:
    """NaN stands for a value that is no number. Some writers follow their locale and use a decimal comma."""

    def number(value: str) -> float:
        try:
            return float(value.replace(",", "."))
        except ValueError:
            return math.nan

    return list(map(number, texts(dataset, keyword)))
