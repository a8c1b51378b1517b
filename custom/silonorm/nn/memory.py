"""How much memory a training step needs, measured on the network itself and the same on every device."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

MIB = 1 << 20

# Beside what is saved, the backward pass holds a layer's incoming and outgoing gradient and a workspace.
_MAPS_IN_FLIGHT = 3


@dataclass(frozen=True)
class MemoryNeed:
    """In bytes."""

    # All parameters and buffers.
    state: int
    # The trainable parameters, and so also one gradient.
    trainable: int
    # A kernel's copies of the largest weight and of its gradient, in the layout that it prefers.
    workspace: int
    per_sample: int

    def of_step(self, batch_size: int, optimizer_buffers: int) -> int:
        fixed = self.state + self.workspace + (1 + optimizer_buffers) * self.trainable
        return fixed + batch_size * self.per_sample


def measure_memory(network: nn.Module, inputs: Tensor) -> MemoryNeed:
    """Add up what autograd saves in a forward pass. In training mode, it moves BN's running statistics."""
    own = _storages([*network.parameters(), *network.buffers()])
    # Kept alive, so that no address is counted for two tensors. A slice would count as its whole batch.
    saved = [inputs.clone()]
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: inputs):
        network(saved[0])
    activations = [size for address, size in _storages(saved).items() if address not in own]
    saved.clear()
    return MemoryNeed(
        state=sum(own.values()),
        trainable=sum(tensor.nbytes for tensor in network.parameters() if tensor.requires_grad),
        workspace=2 * max(tensor.nbytes for tensor in network.parameters()),
        per_sample=(sum(activations) + _MAPS_IN_FLIGHT * max(activations)) // len(inputs),
    )


def _storages(tensors: list[Tensor]) -> dict[int, int]:
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
