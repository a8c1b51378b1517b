"""A site's network, data and training loop for one round, as a method's `Workbench`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from silonorm.core.seeds import derive_seed, random_stream
from silonorm.core.tensors import Tensors
from silonorm.data.dataset import Split
from silonorm.federation.protocol.messages import first_non_finite
from silonorm.methods.interface import Batch, LossFunction, Setup, Training
from silonorm.methods.state import Broadcast, SiteState, Update
from silonorm.nn.models.zoo import network_input
from silonorm.nn.roles import copy_tensors
from silonorm.study import Study
from silonorm.training.augmentation import augment
from silonorm.training.devices import loader_workers, mixed_precision, uses_channels_last
from silonorm.training.loading import read_ahead
from silonorm.training.loop import Diverged, train_locally
from silonorm.training.schedule import cut_into_batches, learning_rate, round_batches

# Scoring keeps no activations, so it can take larger batches than training.
SCORING_BATCH_FACTOR = 4


def _no_exchange(tensors: Tensors) -> Tensors:
    raise TypeError("A method that calls exchange() must set `exchanges = True`.")


@dataclass
class SiteWorkbench:
    study: Study
    setup: Setup
    name: str
    round: int
    device: torch.device
    network: nn.Module
    training_split: Split
    validation_split: Split
    memory_mb: float | None = None
    ask_server: Callable[[Tensors], Tensors] = _no_exchange
    # For the audit: told the positions, images and labels of each batch that is trained on.
    on_training_batch: Callable[[np.ndarray, Tensor, Tensor], None] | None = None
    # What `train` last did.
    training: Training | None = None

    @property
    def training_samples(self) -> int:
        return len(self.training_split)

    @property
    def batch_size(self) -> int:
        """The centralised yardstick's step sees as many samples as one step of all sites together."""
        return self.study.local.batch_size * (
            self.study.sites_per_round if self.study.method.pools_data else 1
        )

    def step(self, state: SiteState, broadcast: Broadcast) -> tuple[SiteState, Update]:
        """The method's step: the site's new state, and what it sends."""
        state, update = self.study.method.site_step(self, state, broadcast)
        assert self.training
        finite_loss = math.isfinite(self.training.mean_loss)
        if name := first_non_finite(update.flat() | state.personal) if finite_loss else "the loss":
            raise Diverged(name)
        return state, update

    def planned_batches(self, batch_size: int | None = None) -> list[np.ndarray]:
        """The positions that each of this round's steps trains on."""
        study, labels = self.study, self.training_split.labels
        size = batch_size or self.batch_size
        return round_batches(study.local, labels, size, self.round, study.seed, "epoch", self.name)

    def rates(self, steps: int) -> list[float]:
        local, rounds = self.study.local, self.study.rounds
        return [learning_rate(local, rounds, self.round - 1 + (step + 1) / steps) for step in range(steps)]

    def load(self, tensors: Tensors) -> None:
        self.network.load_state_dict(tensors)

    def tensors(self) -> Tensors:
        return copy_tensors(self.network)

    def train(
        self,
        *,
        loss: LossFunction | None = None,
        gradient_offset: Tensors | None = None,
        batch_size: int | None = None,
        network: nn.Module | None = None,
    ) -> Training:
        local, split, seed = self.study.local, self.training_split, self.study.seed
        trained = self.network if network is None else network
        steps = self.planned_batches(batch_size)
        generator = torch.Generator().manual_seed(derive_seed(seed, "augment", self.name, self.round))
        batches = self._batches(split, steps, generator)

        def loss_of(batch: Batch, step: int) -> Tensor:
            with mixed_precision(self.study, self.device):
                return loss(batch, step) if loss else self.loss(trained(batch.inputs), batch.labels)

        rates = self.rates(len(steps))
        self.training = train_locally(trained, local, batches, rates, loss_of, gradient_offset or {})
        return self.training

    def full_gradient(self) -> Tensors:
        split, local = self.training_split, self.study.local
        order = random_stream(self.study.seed, "full pass", self.name, self.round).permutation(len(split))
        # Balanced sampling has the same expected gradient as class weights.
        weights = None if local.balance == "none" else self._class_weights
        self.network.train().zero_grad()
        for batch in self._batches(split, cut_into_batches(order, self.batch_size)):
            with mixed_precision(self.study, self.device):
                total = functional.cross_entropy(
                    self.network(batch.inputs), batch.labels, weights, reduction="sum"
                )
            (total / len(split)).backward()
        gradient = {}
        for name, parameter in self.network.named_parameters():
            if parameter.requires_grad:
                decay = local.weight_decay * parameter.detach()
                gradient[name] = (
                    (decay if parameter.grad is None else decay + parameter.grad).cpu().contiguous()
                )
        self.network.zero_grad()
        return gradient

    def batches(
        self, split: Literal["train", "validation"], batch_size: int | None = None, drawn: int | None = None
    ) -> Iterator[Batch]:
        chosen = self.training_split if split == "train" else self.validation_split
        order = np.arange(len(chosen))
        if drawn is not None:
            order = random_stream(self.study.seed, "drawn", split, self.name, self.round).permutation(order)
        return self._batches(chosen, cut_into_batches(order[:drawn], batch_size or self.batch_size))

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.study.local.balance != "weights":
            return functional.cross_entropy(logits, labels)
        # PyTorch's own mean divides by the batch's weights, which undoes them in a batch without positives.
        return functional.cross_entropy(logits, labels, self._class_weights, reduction="sum") / len(labels)

    def exchange(self, tensors: Tensors) -> Tensors:
        return self.ask_server({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})

    def release(self, update: Update) -> Update:
        return update

    def batch(self, split: Split, positions: np.ndarray, generator: torch.Generator | None = None) -> Batch:
        """With a generator, the batch is augmented."""
        return self._for_network(positions, self._read(split, positions), generator)

    def _batches(
        self, split: Split, steps: list[np.ndarray], generator: torch.Generator | None = None
    ) -> Iterator[Batch]:
        stored = read_ahead(partial(self._read, split), steps, loader_workers(self.study, self.device))
        for positions, tensors in zip(steps, stored, strict=True):
            yield self._for_network(positions, tensors, generator)

    def _read(self, split: Split, positions: np.ndarray) -> list[Tensor]:
        pinned = self.device.type == "cuda"
        return [tensor.pin_memory() if pinned else tensor for tensor in split.batch(positions)]

    def _for_network(
        self, positions: np.ndarray, tensors: list[Tensor], generator: torch.Generator | None
    ) -> Batch:
        images, labels = (tensor.to(self.device, non_blocking=True) for tensor in tensors)
        if generator is not None:
            images = augment(images, self.study.local.augment, generator)
            if self.on_training_batch:
                self.on_training_batch(positions, images, labels)
        inputs = network_input(images, self.setup.model).to(self._dtype)
        if uses_channels_last(self.study) and inputs.dim() == 4:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        return Batch(inputs, labels, torch.from_numpy(positions))

    @torch.no_grad()
    def probabilities(self, split: Split) -> np.ndarray:
        self.network.eval()
        scores = [torch.empty(0, self.setup.classes, dtype=torch.float64)]
        size = SCORING_BATCH_FACTOR * self.study.local.batch_size
        for batch in self._batches(split, cut_into_batches(np.arange(len(split)), size)):
            scores.append(self.network(batch.inputs).cpu().double().softmax(dim=1))
        return torch.cat(scores).numpy()

    @cached_property
    def _dtype(self) -> torch.dtype:
        return next(self.network.parameters()).dtype

    @cached_property
    def _class_weights(self) -> Tensor:
        """n / (classes held · n_c), so that each class that the site holds counts equally."""
        counts = torch.tensor(self.training_split.class_counts(self.setup.classes))
        return (counts.sum() / (counts.count_nonzero() * counts.clamp_min(1))).to(self.device, self._dtype)
