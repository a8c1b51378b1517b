"""The server's own network and training, for methods whose server learns. It is built only when asked for."""

from functools import cached_property

import torch
from torch import Tensor, nn

from silonorm.core.seeds import derive_seed
from silonorm.methods.interface import Batch, LossFunction, Setup
from silonorm.study import Study
from silonorm.training.devices import available_cores, choose_device, mixed_precision, place
from silonorm.training.loop import train_locally
from silonorm.training.schedule import learning_rate, round_batches


class ServerWorkbench:
    def __init__(self, study: Study, setup: Setup) -> None:
        self._study = study
        self._setup = setup
        self.batch_size = study.local.batch_size
        self.start_round(0)

    def start_round(self, number: int) -> None:
        self._round, self._calls = number, 0

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self._study.device)

    @cached_property
    def network(self) -> nn.Module:
        return place(self._setup.new_network(), self._study, self.device)

    def train(self, inputs: Tensor, labels: Tensor, loss: LossFunction, epochs: int) -> None:
        study, local = self._study, self._study.local
        self._calls += 1
        # The sites wait meanwhile, so the server need not share the cores.
        torch.set_num_threads(study.compute.threads or available_cores())
        seed = derive_seed(study.seed, "server", self._round, self._calls)
        # Balanced sampling has the same expected gradient as class weights.
        passes = local.model_copy(
            update={
                "steps": None,
                "epochs": epochs,
                "balance": "none" if local.balance == "none" else "sampling",
            }
        )
        steps = [
            torch.from_numpy(rows) for rows in round_batches(passes, labels.numpy(), self.batch_size, 1, seed)
        ]
        batches = (Batch(inputs[rows].to(self.device), labels[rows].to(self.device), rows) for rows in steps)
        rates = [learning_rate(local, study.rounds, self._round - 0.5)] * len(steps)

        def loss_of(batch: Batch, step: int) -> Tensor:
            with mixed_precision(study, self.device):
                return loss(batch, step)

        # For what draws on the global stream, such as dropout.
        torch.manual_seed(seed)
        train_locally(self.network, local, batches, rates, loss_of, {})
