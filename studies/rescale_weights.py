"""Make timm's ImageNet ResNet-18 weights fit for fine-tuning by SGD, without changing what they compute.

    python studies/rescale_weights.py model.safetensors data/resnet18.safetensors

A convolution followed by BN computes the same for weights w and α·w, but a step of SGD then turns it 1/α² as
far. The convolutions of `resnet18.a1_in1k` have up to ten times the norm of fresh ones, so at a rate that the
classifier can bear they hardly learn. This gives each the norm of He's initialisation, √(2·inputs), and
scales the next layer's running statistics to match.
"""

import argparse
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor


def rescale(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = dict(weights)
    for name in [name for name, tensor in weights.items() if tensor.ndim == 4]:
        norm = name.removesuffix(".weight").replace("conv", "bn").replace("downsample.0", "downsample.1")
        alpha = (2 * weights[name].shape[1]) ** 0.5 / weights[name].norm()
        weights[name] = weights[name] * alpha
        weights[f"{norm}.running_mean"] = weights[f"{norm}.running_mean"] * alpha
        weights[f"{norm}.running_var"] = weights[f"{norm}.running_var"] * alpha**2
    return weights


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    save_file(rescale(load_file(arguments.source)), arguments.out)
