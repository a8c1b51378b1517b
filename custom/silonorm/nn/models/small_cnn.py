"""A four-convolution BN network that trains in seconds on a CPU."""

from torch import Tensor, nn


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
