"""The errors that users see, and how much of each may leave a site."""

from collections.abc import Iterable


class SilonormError(Exception):
    """A failure with a known cause. The message names the cause and the remedy."""

    exit_status = 1

    @property
    def shareable(self) -> str:
        """What a site may tell the server. Only `DataError` may name a site's files or patients."""
        return str(self)


class ConfigError(SilonormError):
    """Bad arguments or configuration, found before any training."""

    exit_status = 2

    def __init__(self, problems: str | Iterable[str]) -> None:
        self.problems = [problems] if isinstance(problems, str) else list(problems)
        if len(self.problems) == 1:
            super().__init__(self.problems[0])
        else:
            super().__init__("\n  - ".join([f"{len(self.problems)} problems:", *self.problems]))


class DataError(SilonormError):
    """A problem with a site's own files. The message may name them, so it stays at the site."""

    def __init__(self, message: str, shareable: str = "its data could not be used") -> None:
        super().__init__(message)
        self._shareable = shareable

    @property
    def shareable(self) -> str:
        return self._shareable


class SiteFileError(DataError):
    """A mistake in a site file: bad configuration, but in words that stay at the site."""

    exit_status = 2

    def __init__(self, message: str, shareable: str = "its site file is missing or not valid") -> None:
        super().__init__(message, shareable)


class RunError(SilonormError):
    """A study that started and could not finish."""
