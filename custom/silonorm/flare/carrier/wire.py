"""Messages as FLARE carries them: tensors in the DXO's data, where filters look, and the header as JSON."""

import numpy as np
import torch
from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.dxo import from_shareable as dxo_from_shareable
from nvflare.apis.shareable import Shareable

from silonorm.core.errors import RunError
from silonorm.federation.protocol.messages import Message
from silonorm.flare.carrier.small_arrays import marked_if_small
from silonorm.flare.carrier.turns import LARGE_BYTES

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
