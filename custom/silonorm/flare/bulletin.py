"""What a running job tells the administrator. It travels in FLARE's `show_stats`, which any kit may call."""

from pydantic import BaseModel

GROUP = "silonorm"
KEPT_LINES = 50


class Bulletin(BaseModel):
    # The newest progress lines, and how many there have been.
    lines: list[str] = []
    lines_said: int = 0
    round: int = 0
    # By site. Empty until the run has a checkpoint.
    devices: dict[str, str] = {}
    # For each site that owes a reply, the seconds since it was asked without answering.
    awaited: dict[str, float] = {}
    is_over: bool = False

    def add(self, line: str) -> None:
        self.lines, self.lines_said = [*self.lines, line][-KEPT_LINES:], self.lines_said + 1

    def lines_after(self, count: int) -> list[str]:
        return self.lines[max(len(self.lines) - (self.lines_said - count), 0) :]
