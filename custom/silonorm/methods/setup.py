"""What the server and every site know before round 1."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from silonorm.core.seeds import derive_seed
from silonorm.nn.inputs import InputSpec
from silonorm.nn.models.first_block import FirstBlock, find_first_block
from silonorm.nn.models.zoo import build_network, example_inputs, network_input
from silonorm.nn.norm import reference
from silonorm.nn.norm.normaliser import Frozen
from silonorm.nn.roles import Roles, find_head
from silonorm.nn.settings import ModelSettings
from silonorm.tasks.task import Task
from silonorm.training.settings import LocalSettings


@dataclass(frozen=True)
class Setup:
    model: ModelSettings
    local: LocalSettings
    task: Task
    roles: Roles
    classes: int
    input_spec: InputSpec
    rounds: int
    seed: int
    sites: tuple[str, ...]

    def new_network(self) -> nn.Module:
        """The study's network, for weights to be loaded into."""
        return build_network(self.model, self.classes, self.input_spec, self.seed)

    def example_inputs(self, network: nn.Module) -> Tensor:
        return example_inputs(network, self.model, self.input_spec)

    def normaliser(self, network: nn.Module) -> Frozen | None:
        """How `model.norm` has the BN layers normalise in training, if not by their batch."""
        if self.model.norm == "reference":
            return reference.Reference(self.reference_inputs(network))
        return Frozen() if self.model.norm == "frozen" else None

    def finalise(self, network: nn.Module) -> None:
        """Give the network the running statistics with which it is scored and exported."""
        if self.model.norm == "reference":
            reference.write_statistics(network, self.reference_inputs(network))

    def reference_inputs(self, network: nn.Module) -> Tensor:
        return network_input(self._reference_images, self.model).to(next(network.parameters()))

    @cached_property
    def _reference_images(self) -> Tensor:
        count = self.model.reference_images
        count = count or reference.images_needed(network := self.new_network(), self.example_inputs(network))
        return self.input_spec.references(count, derive_seed(self.seed, "reference images"))

    @cached_property
    def head(self) -> frozenset[str]:
        """The tensors of the classifier."""
        return find_head(network := self.new_network(), self.example_inputs(network))

    @cached_property
    def first_block(self) -> FirstBlock | None:
        return find_first_block(network := self.new_network(), self.example_inputs(network))
