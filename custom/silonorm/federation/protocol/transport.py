"""The one thing that an engine must provide: a way to ask sites and hear back."""

from collections.abc import Mapping
from typing import Protocol

from silonorm.federation.protocol.messages import Message


class Inbox(Protocol):
    """Where the replies to one set of requests go. Call it from one thread at a time."""

    def accept(self, site: str, reply: Message) -> bool:
        """Take a site's reply. False means that it was rejected; the inbox has recorded why."""

    def fail(self, site: str, cause: str) -> None:
        """Record that a site will not reply, with a cause such as "it disconnected"."""

    @property
    def waiting_for(self) -> set[str]:
        """The sites still worth waiting for. Empty as soon as the outcome is settled."""


class Transport(Protocol):
    # Each site keeps one process for the whole run.
    sites_stay_up: bool

    def ask(self, requests: Mapping[str, Message], inbox: Inbox, timeout: float) -> None:
        """Send each site its request. Return when `inbox` waits for nobody, or after `timeout` seconds.

        Requests may share tensors, so nobody may change them in place. Raise `RunError` if the
        engine itself is told to stop.
        """
