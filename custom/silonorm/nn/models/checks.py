"""Try a network on made-up images before any training, to refuse one whose scores would be wrong."""

import re
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from itertools import product

import torch
from torch import Tensor, nn

from silonorm.nn.inputs import InputSpec
from silonorm.nn.models.zoo import Architecture
from silonorm.nn.roles import batch_norm_layers, feeding, find_head, graph_only, observe, undisturbed
from silonorm.nn.settings import ModelSettings

_STAND_IN_SIZES = ((64, 64), (224, 224))
# Autograd's steps that bound their result, and those that keep such a bound.
_BOUNDING = re.compile(r"(Softmax|Sigmoid|Hardsigmoid|Tanh)Backward\d")
_BOUND_KEEPING = re.compile(
    r"(\w*View|Reshape\w*|Squeeze|Unsqueeze|Slice|Select|Cat|Clone|ToCopy|Mean|Max|Amax|\w*Pool\w*)Backward\d"
)
# Of each layer's output, so that large images need little memory.
_VALUES_COMPARED = 4096


def network_problem(network: nn.Module, architecture: Architecture, is_dense: bool = False) -> str | None:
    """Why the network cannot be trained and scored. It and the random stream stay as they were."""
    model = f"model {architecture.settings.name}"
    for name, layer in batch_norm_layers(network).items():
        if layer.running_mean is None:
            return (
                f"{model} has a BN layer, {name}, that keeps no running statistics, so an image's score "
                "would depend on the images scored with it. Give it track_running_stats=True."
            )
    shape = (2, architecture.classes, *(architecture.spec.sides if is_dense else ()))
    with undisturbed(network):
        try:
            found = _logits_problem(network, architecture.inputs(network), shape)
            found = found or _batch_problem(network, architecture)
        # A user's code may raise anything.
        except Exception as error:
            return architecture.failure(network, error)
    return found and f"{model} {found}"


def problems_without_images(
    settings: ModelSettings,
    classes: int | None,
    channels: int | None,
    size: tuple[int, ...] | None,
    check: Callable[[int, InputSpec], list[str]],
) -> list[str]:
    """What `check(classes, spec)` finds whatever the sites' data turn out to be. None is unknown.

    A model may take only the real images, or be installed only at the server and the sites. Neither is a
    fault: the server checks it before round 1.
    """
    if not settings.is_built_in and find_spec(settings.library) is None:
        return []
    of_running: list[list[str]] = []
    of_failing: list[list[str]] = []
    for count, sides in product([channels] if channels else [1, 3], [size] if size else _STAND_IN_SIZES):
        spec = InputSpec(count, tuple(sides))
        width = _width_of_output(Architecture(settings, classes or 2, spec))
        if not (problems := check(classes or max(width or 0, 2), spec)):
            return []
        (of_failing if width is None else of_running).append(problems)
    first, *others = of_running or of_failing
    return [problem for problem in first if size or all(problem in other for other in others)]


def _width_of_output(architecture: Architecture) -> int | None:
    """None if the model cannot take such images."""
    with suppress(Exception), undisturbed(network := architecture.build(seed=0)), torch.no_grad():
        output = network.eval()(architecture.inputs(network))
        return output.shape[1] if len(output) == 2 else None
    return None


def _logits_problem(network: nn.Module, inputs: Tensor, shape: tuple[int, ...]) -> str | None:
    head = find_head(network, inputs.clone())
    fed_by = {}
    for mode, training in (("evaluation", False), ("training", True)):
        with graph_only():
            logits = network.train(training)(inputs.clone())
        found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        if found != shape:
            return f"returns {found} for 2 images in {mode}; it must return logits of shape {shape}."
        if function := _bounding_function(logits):
            return (
                f"ends in a {function} in {mode}. silonorm applies the softmax itself, so no score could "
                "come near 0 or 1. Remove it, and return logits."
            )
        fed_by[mode] = feeding(network, logits) & head
    if fed_by["evaluation"] and not fed_by["evaluation"] & fed_by["training"]:
        return (
            f"scores with {min(fed_by['evaluation'])}, which its logits do not use in training, so it would "
            "never learn. In training, return the main logits before any auxiliary ones."
        )
    return None


def _bounding_function(logits: Tensor) -> str | None:
    step = logits.grad_fn
    while step and _BOUND_KEEPING.fullmatch(step.name()):
        step = step.next_functions[0][0]
    if step and (found := _BOUNDING.fullmatch(step.name())):
        return found[1].lower()
    # One that is written out, or a mean of several.
    return "softmax" if logits.min() >= 0 and (logits.sum(dim=1) - 1).abs().max() < 1e-5 else None


def _batch_problem(network: nn.Module, architecture: Architecture) -> str | None:
    """Score one image in two batches. Every layer counts, since an untrained head may hide a difference."""
    noise = architecture.spec.examples(3)
    inputs = architecture.inputs(network, torch.stack([0.25 + noise[0] / 2, noise[1], 0.3 + noise[2] / 10]))
    stream = torch.get_rng_state()
    first = _outputs_for(0, network, inputs[[0, 1]])
    if torch.equal(stream, torch.get_rng_state()):
        second = _outputs_for(2, network, inputs[[2, 2, 0]])
    else:
        # Dropout that stays on repeats only at the same place in a batch of the same size.
        torch.set_rng_state(stream)
        second = {"": _outputs_for(0, network, inputs[[0, 2]])[""]}
    for name, values in first.items():
        if name in second and values.shape == second[name].shape:
            rounding = max(1e-3, torch.finfo(values.dtype).eps ** 0.5)
            if (values - second[name]).abs().max() > rounding * values.abs().max():
                return (
                    "gives an image a score that depends on the images scored with it, as first seen in the "
                    f"output of {name or 'its forward pass'}. In evaluation, treat each image on its own."
                )
    return None


def _outputs_for(position: int, network: nn.Module, inputs: Tensor) -> dict[str, Tensor]:
    """What each module, in the order in which they finish, makes of the image at `position`."""
    outputs: dict[str, Tensor] = {}

    def record(name: str, module: nn.Module, arguments: object, output: object) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and output.shape[:1] == inputs.shape[:1]:
            values = output[position].flatten()
            if len(values):
                outputs.setdefault(name, values[:: 1 + len(values) // _VALUES_COMPARED].clone())

    # A scripted network takes no hook of its own.
    record("", network, (), observe(network, inputs, record))
    return outputs
