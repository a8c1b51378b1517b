"""Messages as FLARE carries them: tensors in the data of a DXO, where filters look, and the header as JSON."""

import math
import threading
import time
from typing import Any

import numpy as np
import torch
from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.dxo import from_shareable as dxo_from_shareable
from nvflare.apis.fl_constant import FilterKey, FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal
from nvflare.apis.utils.task_utils import get_filters
from nvflare.fuel.utils import fobs

from silonorm.core.errors import ConfigError, RunError
from silonorm.federation.messages import Message
from silonorm.study import ResolvedStudy

# Sites take turns to fetch and send large messages, so the server's memory does not grow with their number.
#
# A turn lapses if its site is slow or gone, and a site that cannot ask for one goes ahead without.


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


# Small arrays, and all of a small message, travel inside it. FLARE has the receiver fetch others in chunks.
#
# Chunks keep memory low for a large model, but their round trips would double the time of a small one's round.


MAX_BYTES = 256 << 10


class SmallArray(np.ndarray):
    """An ordinary array to filters. FLARE's serialiser goes by the exact type."""


class SmallArrayDecomposer(fobs.Decomposer):
    def supported_type(self) -> type:
        return SmallArray

    def decompose(self, target: SmallArray, manager: Any = None) -> list[Any]:
        return [target.dtype.str, list(target.shape), target.tobytes()]

    def recompose(self, data: list[Any], manager: Any = None) -> np.ndarray:
        dtype, shape, values = data
        return np.frombuffer(bytearray(values), dtype).reshape(shape)


def marked_if_small(array: np.ndarray, in_small_message: bool) -> np.ndarray:
    return array.view(SmallArray) if in_small_message or array.nbytes <= MAX_BYTES else array


fobs.register(SmallArrayDecomposer)


# Messages as FLARE carries them: tensors in the DXO's data, where filters look, and the header as JSON.


# An auxiliary message from the server.
TASK_IS_READY = "silonorm.task_is_ready"
# What it says: that so many sites were asked that they take turns, and the largest task's size.
TAKE_TURNS = "take_turns"
TASK_BYTES = "task_bytes"

_HEADER = "silonorm"
# The types of the arrays that are not float32.
_TYPES = "silonorm_types"
_DATA_KINDS = {
    "train": DataKind.WEIGHTS,
    "evaluate": DataKind.WEIGHTS,
    "trained": DataKind.WEIGHT_DIFF,
    "question": DataKind.STATISTICS,
    "answer": DataKind.STATISTICS,
    "scored": DataKind.METRICS,
    "collected": DataKind.METRICS,
}


def to_shareable(message: Message) -> Shareable:
    # NumPy, because FLARE's stock filters expect it. FLARE serialises arrays without pickle.
    small = message.size <= LARGE_BYTES
    arrays = {
        name: marked_if_small(tensor.numpy(force=True), small) for name, tensor in message.tensors.items()
    }
    kind = _DATA_KINDS.get(message.header.kind, DataKind.APP_DEFINED)
    types = {name: array.dtype.name for name, array in arrays.items() if array.dtype != np.float32}
    return DXO(kind, arrays, {_HEADER: message.header_json, _TYPES: types}).to_shareable()


def from_shareable(shareable: Shareable) -> Message:
    """Move the message out of `shareable`, which FLARE keeps alive for longer than we want its arrays."""
    try:
        dxo = dxo_from_shareable(shareable)
        arrays = _as_before_the_filters(dxo) if dxo.get_filter_history() else dxo.data
        tensors = {
            name: torch.from_numpy(np.require(arrays[name], requirements=["C", "W"])) for name in arrays
        }
        header = dxo.meta[_HEADER]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RunError("A message does not hold silonorm's header and numeric arrays.") from error
    dxo.data.clear()
    return Message.from_wire(header, tensors)


def _as_before_the_filters(dxo: DXO) -> dict[str, np.ndarray]:
    """A stock filter's arithmetic turns BN's integer counter into a float64 scalar, for one."""
    restored = {}
    for name, array in dxo.data.items():
        dtype = np.dtype(dxo.meta[_TYPES].get(name, "float32"))
        restored[name] = np.asarray(np.rint(array) if dtype.kind == "i" else array, dtype)
    return restored


# FLARE's filters run last, so they may not change an update that is masked, or that variates follow.


_PROBE = "model_change/probe"


def refuse_filters_that_break_sums(study: ResolvedStudy, fl_ctx: FLContext) -> None:
    """Try each of the site's and the job's result filters on a made-up update, before any training."""
    method = study.loaded_method
    if not (method.plan().has_variates or study.most_in_a_sum > 1):
        return
    job_filters = fl_ctx.get_prop(FLContextKey.RUNNER).task_result_filters
    # From 1e-6 to 1e3, in both signs, so that clipping, rounding and thresholds all show.
    probe = (np.logspace(-6, 3, 1000) * np.resize([1, -1], 1000)).astype(np.float32)
    for result_filter in get_filters("task_result_filters", fl_ctx, job_filters, "train", FilterKey.OUT):
        filtered = result_filter.process(
            DXO(DataKind.WEIGHT_DIFF, {_PROBE: probe.copy()}).to_shareable(), fl_ctx
        )
        if not np.array_equal(dxo_from_shareable(filtered).data.get(_PROBE), probe):
            broken, other = (
                ("masks of privacy.secure", ", or set privacy.secure: false")
                if study.most_in_a_sum > 1
                else (f"control variates of {method.name}", ", or a method without variates")
            )
            raise ConfigError(
                f"its FLARE filter {type(result_filter).__name__} changes updates, which would break the "
                f"{broken}. Use the study's `privacy:` settings in its place{other}"
            )
