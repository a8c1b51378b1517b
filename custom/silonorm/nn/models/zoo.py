"""Build the network that a study names."""

import inspect
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from statistics import fmean
from typing import Any, get_type_hints

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from silonorm.core.errors import ConfigError
from silonorm.core.plugins import resolve
from silonorm.core.settings import nearest_name
from silonorm.core.tensors import Tensors, plain_copy
from silonorm.nn.inputs import InputSpec
from silonorm.nn.norm.layers import convert_normalisation
from silonorm.nn.roles import undisturbed
from silonorm.nn.settings import ModelSettings, Standardisation

TORCHVISION_MODELS = ("resnet18", "resnet50", "densenet121")
# Its functions are in lower case, and its classes are not.
_TORCHVISION_FUNCTION = re.compile(r"torchvision\.models[\w.]*:([a-z]\w*)")
_IMAGENET = Standardisation(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def build_network(settings: ModelSettings, classes: int, spec: InputSpec, seed: int) -> nn.Module:
    """A plain module with random weights that depend on `seed` alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = _construct(settings, classes, spec)
        if not settings.is_built_in:
            _size_lazy_layers(network, settings, spec)
            _accept_bare_tensors(network)
            _hide_further_outputs(network, settings, classes, spec)
        convert_normalisation(network, settings)
    for name in settings.freeze:
        if problem := module_problem(network, name):
            raise ConfigError(f"model.freeze: {settings.name} {problem}")
        network.get_submodule(name).requires_grad_(False)
    return network


def module_problem(network: nn.Module, name: str) -> str | None:
    """What is wrong with a name that a user gave for one of the network's modules."""
    known = [path for path, _ in network.named_modules(remove_duplicate=False) if path]
    if name in known:
        return None
    as_deep = [path for path in known if path.count(".") <= name.count(".")]
    return f"has no module {name!r}. {nearest_name(name, as_deep)}"


def library_weights(settings: ModelSettings, classes: int, spec: InputSpec) -> tuple[Tensors, Tensors]:
    """The tensors that the model's own library loads as `model.arguments` asks, and a fresh model's."""
    states = []
    for loads in (True, False):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            states.append(_construct(settings, classes, spec, loads).state_dict())
    asked, fresh = states
    changed = [name for name in asked if name not in fresh or not torch.equal(asked[name], fresh[name])]
    return {name: plain_copy(asked[name]) for name in changed}, fresh


def with_own_standardisation(settings: ModelSettings, classes: int, spec: InputSpec) -> ModelSettings:
    """A pretrained timm model's mean and deviation are in timm's code, so a site needs no download."""
    values = settings.standardisation
    if values == "auto" and settings.library == "timm":
        config = _timm_config(settings, classes, spec) if settings.is_pretrained else None
        values = Standardisation.of_timm(config) if config else "none"
    if isinstance(values, Standardisation):
        values = for_channels(values, settings, spec.channels)
    return settings.model_copy(update={"standardisation": values})


def for_channels(values: Standardisation, settings: ModelSettings, channels: int) -> Standardisation:
    """timm's values are for colour. A model of other channels gets their mean, as in timm's own loaders."""
    taken = settings.arguments.get("in_chans") or (len(values.mean) if channels == 1 else channels)
    if settings.library != "timm" or len(values.mean) in (1, taken):
        return values
    return Standardisation(mean=(fmean(values.mean),), std=(fmean(values.std),))


def _timm_config(settings: ModelSettings, classes: int, spec: InputSpec) -> dict[str, Any]:
    """Of the weights that the hub's name tells, or else of those that the model's name and tag do."""
    with torch.random.fork_rng(devices=[]):
        config = dict(getattr(_construct(settings, classes, spec), "pretrained_cfg", {}))
    if (hub_name := settings.hub_name or "").startswith("timm/"):
        from timm.models import get_pretrained_cfg

        # Weights newer than this timm have an unknown tag. The server checks them against their config.json.
        with suppress(RuntimeError):
            if named := get_pretrained_cfg(re.split("[/@]", hub_name)[1]):
                config = named.to_dict() | (settings.arguments.get("pretrained_cfg_overlay") or {})
    return config


def torchvision_function(settings: ModelSettings) -> str | None:
    """The name of the function in `torchvision.models` that builds this model, if one does."""
    found = _TORCHVISION_FUNCTION.fullmatch(_path(settings))
    return found[1] if found else None


def network_input(images: Tensor, settings: ModelSettings) -> Tensor:
    """Turn a batch in [0, 1] into what the network takes.

    torchvision's networks keep their three input channels, so that their weights load into the plain class.
    A grey image is repeated for them, and for a standardisation that differs between the colours.
    """
    if _path(settings).startswith("torchvision.models") and images.dim() == 4:
        images = images.expand(-1, 3, -1, -1)
    if not (values := standardisation(settings)):
        return images
    mean, std = _statistics(values, images.device, images.dtype, images.dim() - 2)
    return (images - mean) / std


def standardisation(settings: ModelSettings) -> Standardisation | None:
    if isinstance(settings.standardisation, Standardisation):
        return settings.standardisation
    return _IMAGENET if settings.standardisation == "auto" and torchvision_function(settings) else None


@cache
def _statistics(values: Standardisation, device: torch.device, dtype: torch.dtype, sides: int) -> Tensor:
    """Made once, because copying them to a GPU makes the host wait for it."""
    with torch.inference_mode(False):
        return torch.tensor([values.mean, values.std], device=device, dtype=dtype).view(2, -1, *[1] * sides)


def example_inputs(network: nn.Module, settings: ModelSettings, spec: InputSpec) -> Tensor:
    """Two images of noise, always the same, as `network` takes them."""
    images = spec.examples(2)
    return network_input(images, settings).to(next(network.parameters(), images))


def failure(network: nn.Module, settings: ModelSettings, spec: InputSpec, error: Exception) -> str:
    """What to tell the user of an error in the network's forward pass."""
    mode = " in training" if network.training else ""
    other = "try model.stem: small" if settings.name in TORCHVISION_MODELS else "check model.arguments"
    return (
        f"model {settings.name} on images of {spec} fails{mode}: "
        f"{_reason(error)}. Change images.size or images.channels, or {other}."
    )


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def _path(settings: ModelSettings) -> str:
    return f"torchvision.models:{settings.name}" if settings.name in TORCHVISION_MODELS else settings.name


def _construct(settings: ModelSettings, classes: int, spec: InputSpec, loads: bool = False) -> nn.Module:
    build = _OWN_MODELS.get(settings.name) or resolve(_path(settings), "model.name")
    if len(spec.sides) == 3 and torchvision_function(settings):
        raise ConfigError(
            f"model {settings.name} takes 2-D images. For volumes, use small_cnn, unet or one of MONAI's."
        )
    try:
        network = build(**_arguments(build, settings, classes, spec, loads))
    except Exception as error:
        if loads:
            raise ConfigError(
                f"model.arguments asks {settings.name} for weights, and it gave none: {_reason(error)}. "
                "Offline, give the path of a weights file as model.pretrained."
            ) from error
        raise ConfigError(
            f"model: cannot build {settings.name}: {_reason(error)}. Check model.arguments."
        ) from error
    if not isinstance(network, nn.Module):
        raise ConfigError(
            f"model.name: {settings.name} gives a {type(network).__name__}, not a torch.nn.Module."
        )
    if settings.stem == "small" and not inspect.isclass(build):
        _shrink_stem(network, settings)
    return network


def _arguments(
    build: Callable[..., Any],
    settings: ModelSettings,
    classes: int,
    spec: InputSpec,
    loads: bool,
) -> dict[str, Any]:
    """A library loads weights only if `loads` and the study asks. Some of its models would by default."""
    arguments = _data_arguments(build, settings, classes, spec)
    for name, parameter in inspect.signature(build).parameters.items():
        if name in settings.weights_arguments and parameter.default:
            arguments[name] = False if name == "pretrained" else None
    if not loads:
        return arguments | {
            name: value
            for name, value in settings.arguments.items()
            if name not in settings.weights_arguments
        }
    if torchvision_function(settings) and any(map(settings.arguments.get, ("weights", "pretrained"))):
        # torchvision loads them only with the head that they came with.
        return {name: value for name, value in settings.arguments.items() if name != "num_classes"}
    return arguments | settings.arguments


def _data_arguments(
    build: Callable[..., Any], settings: ModelSettings, classes: int, spec: InputSpec
) -> dict[str, Any]:
    """What `build` must be told of the data, in its own library's words."""
    channels, sides = spec.channels, list(spec.sides)
    if channels == 1 and (values := standardisation(settings)):
        channels = len(values.mean)
    offered: dict[str, Any] = {"num_classes": classes, "in_channels": channels}
    parameters = inspect.signature(build).parameters
    accepted = set(parameters)
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if settings.name in _OWN_MODELS:
        offered |= {"side": min(sides), "sides": sides, "is_3d": len(sides) == 3}
    elif settings.library == "timm":
        offered["in_chans"] = channels
        accepted |= {"num_classes", "in_chans"} if passes_on else set()
    elif settings.library == "monai":
        offered |= {"out_channels": classes, "classes": classes, "n_input_channels": channels}
        offered |= {"spatial_dims": len(sides), "in_shape": spec.shape, "img_size": sides}
        if passes_on:
            # To the class that a function returns, or to a base class.
            made = build if inspect.isclass(build) else get_type_hints(build)["return"]
            accepted.update(*(inspect.signature(base).parameters for base in made.__mro__))
    elif passes_on and not inspect.isclass(build):
        accepted.add("num_classes")
    return {key: value for key, value in offered.items() if key in accepted}


def _shrink_stem(network: nn.Module, settings: ModelSettings) -> None:
    # Importing torchvision takes seconds, which runs of the other models need not pay.
    from torchvision import models

    if isinstance(network, models.DenseNet):
        first, pooling = "features.conv0", "features.pool0"
    elif isinstance(network, models.ResNet):
        first, pooling = "conv1", "maxpool"
    else:
        raise ConfigError(
            f"model.stem: small is for torchvision's ResNets and DenseNets, not {settings.name}."
        )
    outputs, inputs = network.get_parameter(f"{first}.weight").shape[:2]
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    network.set_submodule(first, convolution)
    network.set_submodule(pooling, nn.Identity())


def _size_lazy_layers(network: nn.Module, settings: ModelSettings, spec: InputSpec) -> None:
    """A lazy layer makes its tensors when it first runs."""
    if not _lazy_tensors(network):
        return
    try:
        with torch.no_grad():
            network.eval()(example_inputs(network, settings, spec))
    except Exception as error:
        raise ConfigError(failure(network, settings, spec, error)) from error
    network.train()
    if unsized := _lazy_tensors(network):
        raise ConfigError(
            f"model {settings.name} has a lazy layer that does not run in evaluation, so {unsized[0]} has no "
            "shape. Give that layer its input size."
        )


def _lazy_tensors(network: nn.Module) -> list[str]:
    return [name for name, tensor in network.state_dict(keep_vars=True).items() if is_lazy(tensor)]


def _accept_bare_tensors(network: nn.Module) -> None:
    """Some classes, such as MNASNet, refuse tensors without the versions that `state_dict` attaches."""
    try:
        network.load_state_dict(dict(network.state_dict()))
    except ValueError:
        vars(network)["load_state_dict"] = partial(_load_with_versions, network)


def _load_with_versions(network: nn.Module, tensors: Mapping[str, Tensor], **options: bool) -> Any:
    versioned = OrderedDict(tensors)
    vars(versioned).update(vars(network.state_dict()))
    return type(network).load_state_dict(network, versioned, **options)


def _hide_further_outputs(network: nn.Module, settings: ModelSettings, classes: int, spec: InputSpec) -> None:
    """Make a network that returns several things return its logits. Any other stays as its class made it."""
    for training in (False, True):
        # `network_problems` explains a failure.
        with undisturbed(network), torch.no_grad(), suppress(Exception):
            if not isinstance(network.train(training)(example_inputs(network, settings, spec)), Tensor):
                network.register_forward_hook(partial(_logits_among, classes))
                return


def _logits_among(classes: int, network: nn.Module, inputs: tuple[Tensor, ...], outputs: Any) -> Any:
    named = outputs._asdict() if hasattr(outputs, "_asdict") else outputs
    if isinstance(named, Mapping):
        candidates = [named.get("logits"), named.get("out"), *named.values()]
    else:
        candidates = list(outputs) if isinstance(outputs, tuple | list) else []
    shapes = (classes,), (classes, *inputs[0].shape[2:])
    tensors = [each for each in candidates if isinstance(each, Tensor)]
    return next((each for shape in shapes for each in tensors if each.shape[1:] == shape), outputs)


# A four-convolution BN network that trains in seconds on a CPU.


class SmallCNN(nn.Module):
    def __init__(
        self,
        num_classes: int = 10,
        in_channels: int = 1,
        width: int = 16,
        side: int = 28,
        is_3d: bool = False,
    ) -> None:
        """`side` is the images' shorter side, which decides how often the maps are halved."""
        super().__init__()
        channels = [in_channels, width, 2 * width, 2 * width, 4 * width]
        strides = [2 if side > 16 else 1, 2, 1, 2 if side > 8 else 1]
        convolution, norm = (nn.Conv3d, nn.BatchNorm3d) if is_3d else (nn.Conv2d, nn.BatchNorm2d)
        layers: list[nn.Module] = []
        for inputs, outputs, stride in zip(channels, channels[1:], strides, strict=False):
            layers += [
                convolution(inputs, outputs, 3, stride, padding=1, bias=False),
                norm(outputs),
                nn.ReLU(inplace=True),
            ]
        self.features = nn.Sequential(*layers)
        self.pool = nn.AdaptiveAvgPool3d(2) if is_3d else nn.AdaptiveAvgPool2d(4)
        self.classifier = nn.Linear((8 if is_3d else 16) * channels[-1], num_classes)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.features(images)
        if maps.shape[2:] != (4, 4):
            maps = self.pool(maps)
        return self.classifier(maps.flatten(1))


# MONAI's residual U-Net of four levels, with BN.


_HALVINGS = 3


def unet(num_classes: int, in_channels: int, sides: Sequence[int], width: int = 16) -> nn.Module:
    from monai.networks.nets import UNet

    if any(side % 2**_HALVINGS for side in sides):
        raise ValueError(f"each side of images.size must be a multiple of {2**_HALVINGS}")
    channels = [width << level for level in range(_HALVINGS + 1)]
    return UNet(
        len(sides), in_channels, num_classes, channels, [2] * _HALVINGS, num_res_units=2, norm="batch"
    )


_OWN_MODELS: dict[str, Callable[..., nn.Module]] = {"small_cnn": SmallCNN, "unet": unet}
