"""What the federation lends a method: facts about the study, and a site's network, data and training loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from silonorm.core.tensors import Tensors
from silonorm.methods.state import Update
from silonorm.nn.first_block import FirstBlock, find_first_block
from silonorm.nn.models.zoo import build_network, example_inputs
from silonorm.nn.roles import Roles
from silonorm.nn.settings import ModelSettings
from silonorm.nn.tracing import find_head


@dataclass(frozen=True)
class Setup:
    """What the server and every site know before round 1."""

    model: ModelSettings
    roles: Roles
    classes: int
    image_shape: tuple[int, ...]
    rounds: int
    seed: int
    sites: tuple[str, ...] = ()
    # How many tensors the optimiser keeps for each parameter.
    optimizer_buffers: int = 0
    weight_decay: float = 0.0

    def new_network(self) -> nn.Module:
        """The study's network, for weights to be loaded into."""
        return build_network(self.model, self.classes, self.image_shape, self.seed)

    @cached_property
    def head(self) -> frozenset[str]:
        """The tensors of the classifier."""
        network = self.new_network()
        return find_head(network, example_inputs(network, self.model, self.image_shape))

    @cached_property
    def first_block(self) -> FirstBlock | None:
        network = self.new_network()
        return find_first_block(network, example_inputs(network, self.model, self.image_shape))


@dataclass(frozen=True)
class ServerRound:
    setup: Setup
    # Counted from 1.
    number: int
    # p_i of all sites, present or not. They add up to 1.
    weights: dict[str, float]
    # The training samples at the sites that are asked.
    samples: int = 0
    server: "ServerBench | None" = None


class Batch(NamedTuple):
    """Ready for the network, on its device. `positions` index the split."""

    inputs: Tensor
    labels: Tensor
    positions: Tensor


class Training(NamedTuple):
    steps: int
    mean_loss: float
    # A = Σ a_t in w₀ − w_E = Σ a_t·g_t, which holds for SGD with any rates and momentum.
    rate_sum: float


# From the batch and the step's number within the round, counted from 0.
LossFunction = Callable[[Batch, int], Tensor]


class Workbench(Protocol):
    """One site for one round."""

    setup: Setup
    name: str
    round: int
    device: torch.device
    network: nn.Module
    # MiB for a training step, if the site's own file states it.
    memory_mb: float | None

    @property
    def training_samples(self) -> int: ...

    def load(self, tensors: Tensors) -> None:
        """Set the whole state of the network."""

    def tensors(self) -> Tensors:
        """A copy of the network's state, on the CPU."""

    def train(
        self,
        *,
        loss: LossFunction | None = None,
        gradient_offset: Tensors | None = None,
        batch_size: int | None = None,
        network: nn.Module | None = None,
    ) -> Training:
        """The round's local steps. `gradient_offset` is added to every step's gradient.

        `network` is trained in place of the site's own, and needs a `loss` that runs it.
        """

    def full_gradient(self) -> Tensors:
        """The gradient of the training objective, weight decay included, over all training samples."""

    def batches(
        self, split: Literal["train", "validation"], batch_size: int | None = None, drawn: int | None = None
    ) -> Iterator[Batch]:
        """Each sample of the split once, not augmented: in stored order, or `drawn` at random."""

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Mean cross-entropy, with the site's class weights if the study asks for them."""

    def exchange(self, tensors: Tensors) -> Tensors:
        """Send tensors in mid-round and wait for the method's `answer`. Needs `Method.exchanges`."""

    def release(self, update: Update) -> Update:
        """The update as it may leave the site, after any clipping and noise."""


class ServerBench(Protocol):
    """A network for the server to train, with the optimiser and learning rate that the sites use."""

    batch_size: int

    @property
    def device(self) -> torch.device: ...

    @property
    def network(self) -> nn.Module: ...

    def train(self, inputs: Tensor, labels: Tensor, loss: LossFunction, epochs: int) -> None:
        """Shuffled passes over the rows of `inputs`, which a batch's `positions` index."""
