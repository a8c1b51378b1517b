"""The network of the digits. Stock FLARE builds it again from its class alone."""

from silonorm.nn.models.small_cnn import SmallCNN


class Small(SmallCNN):
    def __init__(self) -> None:
        super().__init__(side=8)
