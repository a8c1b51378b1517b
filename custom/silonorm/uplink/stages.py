"""The seam for all that is done to an update on its way out. Stages run as clip, compress, noise, mask."""

from collections.abc import Callable
from typing import NamedTuple

from silonorm.core.tensors import Tensors


class Outgoing(NamedTuple):
    wire: Tensors
    # What `wire` adds to the server's sum. A site's variates must follow this, not the update that it made.
    as_decoded: Tensors
    # What the stages carry to the next round, such as a residual. It is stored with the site's state.
    memory: Tensors


Stage = Callable[[Outgoing], Outgoing]
