"""Messages as FLARE carries them: tensors in the data of a DXO, where filters look, and the header as JSON.

Small arrays, and all of a small message, travel inside it. FLARE has the receiver fetch others in chunks,
which keep memory low for a large model, but whose round trips would double the time of a small one's round.
"""

import math
import threading
import time
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.dxo import from_shareable as dxo_from_shareable
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal
from nvflare.fuel.utils import fobs

from silonorm.core.errors import RunError
from silonorm.federation.messages import Message

LARGE_BYTES = 8 << 20
_LARGE_ARRAY_BYTES = 256 << 10
# In the DXO's metadata: the header, and the types of the arrays that are not float32.
_HEADER, _TYPES = "silonorm", "silonorm_types"
_DATA_KINDS = {
    "train": DataKind.WEIGHTS,
    "evaluate": DataKind.WEIGHTS,
    "trained": DataKind.WEIGHT_DIFF,
    "question": DataKind.STATISTICS,
    "answer": DataKind.STATISTICS,
    "scored": DataKind.METRICS,
    "collected": DataKind.METRICS,
}

# An auxiliary message from the server. It gives the largest task's size, and whether the sites need slots.
TASK_IS_READY = "silonorm.task_is_ready"
TASK_BYTES, NEEDS_SLOT = "task_bytes", "needs_slot"

TRANSFERS_AT_ONCE = 3
_SLOT_SECONDS = 10.0
_TAKE_SLOT, FREE_SLOT, _ASK_AGAIN_IN = "silonorm.take_slot", "silonorm.free_slot", "ask_again_in"
# The server answers a request for a slot by then, so that a waiting site notices an abort.
_ANSWER_SECONDS = 3.0
# A waiting site holds one of the 64 threads on which FLARE also receives the replies.
_MAX_WAITING = 24


def to_shareable(message: Message) -> Shareable:
    arrays, is_small = {}, message.size <= LARGE_BYTES
    for name, tensor in message.tensors.items():
        # NumPy, because FLARE's stock filters expect it. FLARE serialises arrays without pickle.
        array = tensor.numpy(force=True)
        arrays[name] = array.view(SmallArray) if is_small or array.nbytes <= _LARGE_ARRAY_BYTES else array
    kind = _DATA_KINDS.get(message.header.kind, DataKind.APP_DEFINED)
    types = {name: array.dtype.name for name, array in arrays.items() if array.dtype != np.float32}
    return DXO(kind, arrays, {_HEADER: message.header_json, _TYPES: types}).to_shareable()


def from_shareable(shareable: Shareable) -> Message:
    """Move the message out of `shareable`, which FLARE keeps alive for longer than we want its arrays."""
    try:
        dxo, tensors = dxo_from_shareable(shareable), {}
        for name, array in dxo.data.items():
            if dxo.get_filter_history():
                # A stock filter's arithmetic turns BN's integer counter into a float64 scalar, for one.
                dtype = np.dtype(dxo.meta[_TYPES].get(name, "float32"))
                array = np.asarray(np.rint(array) if dtype.kind == "i" else array, dtype)
            tensors[name] = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        header = dxo.meta[_HEADER]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RunError("A message does not hold silonorm's header and numeric arrays.") from error
    dxo.data.clear()
    return Message.from_wire(header, tensors)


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


fobs.register(SmallArrayDecomposer)


class TransferSlots:
    """Only a few sites at once fetch or send a large message, so the server's memory does not grow with them.

    A slot lapses if its site is slow or gone, and a site that cannot ask for one goes ahead without.
    """

    def __init__(self, count: int, seconds: float = _SLOT_SECONDS) -> None:
        self.count, self._seconds = count, seconds
        # By site: when its slot lapses, and when it last asked for one.
        self.ends: dict[str, float] = {}
        self.asked: dict[str, float] = defaultdict(lambda: -math.inf)
        self._changed = threading.Condition()
        self._seats = threading.Semaphore(_MAX_WAITING)

    def serve(self, fl_ctx: FLContext) -> None:
        for topic in (_TAKE_SLOT, FREE_SLOT):
            fl_ctx.get_engine().register_aux_message_handler(topic, self._hear)

    def take(self, site: str, patience: float) -> bool:
        with self._changed:
            self.ends.pop(site, None)
            if not self._changed.wait_for(self._has_room, patience):
                return False
            self.ends[site] = time.monotonic() + self._seconds
            return True

    def free(self, site: str) -> None:
        with self._changed:
            self.ends.pop(site, None)
            self._changed.notify()

    def _has_room(self) -> bool:
        return sum(end > time.monotonic() for end in self.ends.values()) < self.count

    def _hear(self, topic: str, request: Shareable, fl_ctx: FLContext) -> Shareable:
        site, reply = fl_ctx.get_peer_context().get_identity_name(), make_reply(ReturnCode.OK)
        if topic == FREE_SLOT:
            self.free(site)
            return reply
        self.asked[site] = time.monotonic()
        if self._seats.acquire(blocking=False):
            if not self.take(site, _ANSWER_SECONDS):
                reply[_ASK_AGAIN_IN] = 0.0
            self._seats.release()
        else:
            reply[_ASK_AGAIN_IN] = _ANSWER_SECONDS
        return reply


def await_slot(fl_ctx: FLContext, abort_signal: Signal) -> None:
    while not abort_signal.triggered:
        reply = send_aside(["server"], _TAKE_SLOT, Shareable(), 10 * _ANSWER_SECONDS, fl_ctx).get("server")
        if reply is None or _ASK_AGAIN_IN not in reply:
            return
        time.sleep(reply[_ASK_AGAIN_IN])


def send_aside(
    targets: list[str], topic: str, request: Shareable, timeout: float, fl_ctx: FLContext
) -> dict[str, Shareable]:
    """An auxiliary message, which nothing sends again. Returns the replies that came within `timeout`."""
    return fl_ctx.get_engine().send_aux_request(targets, topic, request, timeout, fl_ctx, optional=True) or {}
