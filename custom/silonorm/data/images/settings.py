"""A study's `images:` key: how every site turns a file into the model's input."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator

from silonorm.core.settings import Settings

MAX_SIDE = 8192
MAMMOGRAM_SHAPE = (512, 320)
# Without `size`, plain images keep their own size if they share one no larger than this.
MAX_NATIVE_SIDE = 512
PLAIN_SHAPE = (224, 224)


def _size(value: object) -> int | tuple[int, int] | None:
    if value is None:
        return None
    parts = value if isinstance(value, list | tuple) else re.split(r"[x×,]", str(value).lower())
    texts = [str(part).strip() for part in parts]
    if len(texts) not in (1, 2) or not all(text.isdecimal() and 1 <= int(text) <= MAX_SIDE for text in texts):
        raise ValueError(
            f"{value!r} is not a size. Give one number or [height, width], from 1 to {MAX_SIDE}."
        )
    return int(texts[0]) if len(texts) == 1 else (int(texts[0]), int(texts[1]))


def _number(value: object) -> object:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


class ImageSettings(Settings):
    # auto: `mammogram` for DICOM files of modality MG, `plain` for all others.
    kind: Literal["auto", "plain", "mammogram"] = "auto"
    size: Annotated[int | tuple[int, int] | None, BeforeValidator(_size)] = None
    # None: 3 if any image has colour, else 1. Mammograms are grey.
    channels: Annotated[Literal[1, 3] | None, BeforeValidator(_number)] = None

    @property
    def shape(self) -> tuple[int, int] | None:
        """Height and width, or None where they depend on the images."""
        if self.size is None:
            return MAMMOGRAM_SHAPE if self.kind == "mammogram" else None
        return (self.size, self.size) if isinstance(self.size, int) else self.size
