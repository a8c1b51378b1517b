"""Each sample's own gradient, for DP-SGD's clipping and for the Fisher information."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from silonorm.core.tensors import Tensors
from silonorm.nn.roles import trainable_weights

# The mean loss of logits and labels.
Loss = Callable[[Tensor, Tensor], Tensor]


def per_sample_gradients(network: nn.Module, inputs: Tensor, labels: Tensor, loss: Loss) -> Tensors:
    """By trainable parameter, one row for each sample. The network sees each sample as a batch of one."""
    own = trainable_weights(network)
    # Each place once: functional_call does not restore a module that it reaches by two paths.
    first_names = {parameter: name for name, parameter in own.items()}
    places = {
        place: first_names[parameter]
        for path, module in network.named_modules()
        for place, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False)
        if parameter.requires_grad
    }

    def loss_of(weights: Tensors, sample: Tensor, label: Tensor) -> Tensor:
        placed = {place: weights[name] for place, name in places.items()}
        return loss(torch.func.functional_call(network, placed, sample[None], tie_weights=False), label[None])

    vectorised = torch.func.vmap(torch.func.grad(loss_of), in_dims=(None, 0, 0), randomness="different")
    try:
        weights = {name: _in_standard_layout(tensor.detach()) for name, tensor in own.items()}
        return vectorised(weights, _in_standard_layout(inputs), labels)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        # vmap cannot follow a module that branches on its input's values or has its own autograd function.
        rows = [
            torch.autograd.grad(loss_of(own, sample, label), list(own.values()), materialize_grads=True)
            for sample, label in zip(inputs, labels, strict=True)
        ]
        return dict(zip(own, map(torch.stack, zip(*rows, strict=True)), strict=True))


def _in_standard_layout(tensor: Tensor) -> Tensor:
    """vmap knows no other, and `contiguous` would leave a 1 × 1 kernel its channels-last strides."""
    return tensor.flatten().view(tensor.shape)
