"""Sites take turns to fetch and send large messages, so the server's memory does not grow with their number.

A turn lapses if its site is slow or gone, and a site that cannot ask for one goes ahead without.
"""

import math
import threading
import time

from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal

TRANSFERS_AT_ONCE = 3
LARGE_BYTES = 8 << 20
TURN_SECONDS = 10.0

_ASK = "silonorm.ask_for_turn"
_END = "silonorm.end_turn"
_ASK_AGAIN_IN = "ask_again_in"
# The server answers by then, so that a waiting site notices an abort.
_ANSWER_SECONDS = 3.0
# A waiting site holds one of the 64 threads on which FLARE also receives the replies.
_MAX_WAITING = 24


class Turns:
    """The server's side."""

    def __init__(self, at_once: int, turn_seconds: float = TURN_SECONDS) -> None:
        self.at_once = at_once
        self._turn_seconds = turn_seconds
        self._ends: dict[str, float] = {}
        self._asked: dict[str, float] = {}
        self._changed = threading.Condition()
        self._seats = threading.Semaphore(_MAX_WAITING)

    def serve(self, fl_ctx: FLContext) -> None:
        for topic in (_ASK, _END):
            fl_ctx.get_engine().register_aux_message_handler(topic, self._hear)

    def begin(self, site: str, patience: float) -> bool:
        with self._changed:
            self._ends.pop(site, None)
            if not self._changed.wait_for(self._has_room, patience):
                return False
            self._ends[site] = time.monotonic() + self._turn_seconds
            return True

    def end(self, site: str) -> None:
        with self._changed:
            self._ends.pop(site, None)
            self._changed.notify()

    def is_held_by(self, site: str) -> bool:
        return site in self._ends

    def last_asked(self, site: str) -> float:
        return self._asked.get(site, -math.inf)

    def _has_room(self) -> bool:
        return sum(end > time.monotonic() for end in self._ends.values()) < self.at_once

    def _hear(self, topic: str, request: Shareable, fl_ctx: FLContext) -> Shareable:
        site, reply = fl_ctx.get_peer_context().get_identity_name(), make_reply(ReturnCode.OK)
        if topic == _END:
            self.end(site)
            return reply
        self._asked[site] = time.monotonic()
        if self._seats.acquire(blocking=False):
            if not self.begin(site, _ANSWER_SECONDS):
                reply[_ASK_AGAIN_IN] = 0.0
            self._seats.release()
        else:
            reply[_ASK_AGAIN_IN] = _ANSWER_SECONDS
        return reply


def await_turn(fl_ctx: FLContext, abort_signal: Signal) -> None:
    while not abort_signal.triggered:
        reply = _tell_server(_ASK, 10 * _ANSWER_SECONDS, fl_ctx)
        if reply is None or _ASK_AGAIN_IN not in reply:
            return
        time.sleep(reply[_ASK_AGAIN_IN])


def end_turn(fl_ctx: FLContext) -> None:
    """After a fetch. The server itself ends a turn for sending, once it has dealt with the reply."""
    _tell_server(_END, 0, fl_ctx)


def _tell_server(topic: str, timeout: float, fl_ctx: FLContext) -> Shareable | None:
    replies = fl_ctx.get_engine().send_aux_request(
        ["server"], topic, Shareable(), timeout, fl_ctx, optional=True
    )
    return (replies or {}).get("server")
