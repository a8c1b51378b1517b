"""Left and right, as sheets spell them."""

import re

from silonorm.data.spelling import fold

SIDES = ("L", "R")
SIDE_NAMES = {"L": "left", "R": "right"}
# English, German, Dutch, French, Spanish, Italian, Portuguese, Polish, and Chinese or Japanese.
_SPELLINGS = {
    (
        "L",
    ): r"l|lt|left|li|link(s|e|er)|g|gauche|i|izq(uierd[ao])?|s|sx|sin(istr[ao])?|e|esquerd[ao]|lew[ay]|左",
    ("R",): r"r|rt|right|re|recht(s|e|er)|d|droite?|der(ech[ao])?|dx|destr[ao]|direit[ao]|praw[ay]|右",
    SIDES: r"b|both|bilat\w*|beid\w+|l ?[+/&,]? ?r|r ?[+/&,]? ?l|left (and|&) right",
}
_BREAST = re.compile(r"\b(breasts?|brust|sein|mama|side)\b|[乳侧側]")


def named_sides(text: str) -> tuple[str, ...]:
    """Empty if the text names no side."""
    word = _BREAST.sub("", fold(text).replace("_", " ")).strip(" .")
    return next((sides for sides, spellings in _SPELLINGS.items() if re.fullmatch(spellings, word)), ())
