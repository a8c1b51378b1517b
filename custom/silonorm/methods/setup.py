"""What the server and every site know before round 1."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from silonorm.nn.first_block import FirstBlock, find_first_block
from silonorm.nn.models.zoo import build_network, example_inputs
from silonorm.nn.roles import Roles
from silonorm.nn.settings import ModelSettings
from silonorm.nn.tracing import find_head
from silonorm.tasks.task import Task
from silonorm.training.settings import LocalSettings


@dataclass(frozen=True)
class Setup:
    model: ModelSettings
    local: LocalSettings
    task: Task
    roles: Roles
    classes: int
    image_shape: tuple[int, ...]
    rounds: int
    seed: int
    sites: tuple[str, ...]

    def new_network(self) -> nn.Module:
        """The study's network, for weights to be loaded into."""
        return build_network(self.model, self.classes, self.image_shape, self.seed)

    def example_inputs(self, network: nn.Module) -> Tensor:
        return example_inputs(network, self.model, self.image_shape)

    @cached_property
    def head(self) -> frozenset[str]:
        """The tensors of the classifier."""
        return find_head(network := self.new_network(), self.example_inputs(network))

    @cached_property
    def first_block(self) -> FirstBlock | None:
        return find_first_block(network := self.new_network(), self.example_inputs(network))
