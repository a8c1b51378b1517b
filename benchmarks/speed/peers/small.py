"""The network of the digits. Stock FLARE builds it again from its class alone."""

from silonorm.nn.models.zoo import SmallCNN


class Small(SmallCNN):
    def __init__(self) -> None:
        super().__init__(sides=(8, 8))
