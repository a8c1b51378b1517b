"""What makes FedGKT's site model of a network's first block: two bottleneck blocks and a classifier.

With the block's own convolution that is eight layers, the ResNet-8 of He et al. 2020.
"""

from torch import Tensor, nn

_PLANES = 16
_WIDTH = 4 * _PLANES
_LAYERS_BY_DIMENSIONS = {
    1: (nn.Conv1d, nn.BatchNorm1d),
    2: (nn.Conv2d, nn.BatchNorm2d),
    3: (nn.Conv3d, nn.BatchNorm3d),
}


def _convolution(inputs: int, outputs: int, size: int, dimensions: int) -> list[nn.Module]:
    convolution, norm = _LAYERS_BY_DIMENSIONS[dimensions]
    return [convolution(inputs, outputs, size, padding=size // 2, bias=False), norm(outputs)]


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, dimensions: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_convolution(inputs, _PLANES, 1, dimensions),
            nn.ReLU(inplace=True),
            *_convolution(_PLANES, _PLANES, 3, dimensions),
            nn.ReLU(inplace=True),
            *_convolution(_PLANES, _WIDTH, 1, dimensions),
        )
        self.shortcut = nn.Sequential(
            *([] if inputs == _WIDTH else _convolution(inputs, _WIDTH, 1, dimensions))
        )

    def forward(self, maps: Tensor) -> Tensor:
        return (self.residual(maps) + self.shortcut(maps)).relu_()


class ResNet8Top(nn.Module):
    def __init__(self, feature_shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        dimensions = max(len(feature_shape) - 1, 1)
        self.blocks = nn.Sequential(
            _Bottleneck(feature_shape[0], dimensions), _Bottleneck(_WIDTH, dimensions)
        )
        self.classifier = nn.Linear(_WIDTH, classes)

    def forward(self, features: Tensor) -> Tensor:
        maps = self.blocks(features if features.dim() > 2 else features[..., None])
        return self.classifier(maps.flatten(2).mean(dim=2))
