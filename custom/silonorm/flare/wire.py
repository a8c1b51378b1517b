"""Messages as FLARE carries them: tensors in the DXO's data, where filters look, and the header as JSON."""

import numpy as np
import torch
from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.dxo import from_shareable as dxo_from_shareable
from nvflare.apis.shareable import Shareable

from silonorm.errors import RunError
from silonorm.federation.messages import Message

# Auxiliary messages from the server. Both are empty, and so is the reply to the second.
TASK_IS_READY = "silonorm.task_is_ready"
ARE_YOU_THERE = "silonorm.are_you_there"

_HEADER = "silonorm"
_DATA_KINDS = {
    "train": DataKind.WEIGHTS,
    "evaluate": DataKind.WEIGHTS,
    "trained": DataKind.WEIGHT_DIFF,
    "question": DataKind.STATISTICS,
    "answer": DataKind.STATISTICS,
    "scored": DataKind.METRICS,
}


def to_shareable(message: Message) -> Shareable:
    # NumPy, because FLARE's stock filters expect it. FLARE serialises arrays without pickle.
    arrays = {name: tensor.detach().cpu().numpy() for name, tensor in message.tensors.items()}
    kind = _DATA_KINDS.get(message.header.kind, DataKind.APP_DEFINED)
    return DXO(kind, arrays, {_HEADER: message.header_json}).to_shareable()


def from_shareable(shareable: Shareable) -> Message:
    """Move the message out of `shareable`, which FLARE keeps alive for longer than we want its arrays."""
    try:
        dxo = dxo_from_shareable(shareable)
        # Arithmetic in a filter turns a zero-dimensional array into a NumPy scalar.
        tensors = {
            name: torch.from_numpy(np.require(array, requirements="CW")) for name, array in dxo.data.items()
        }
        header = dxo.meta[_HEADER]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RunError("A message does not hold silonorm's header and numeric arrays.") from error
    dxo.data.clear()
    return Message.from_wire(header, tensors)
