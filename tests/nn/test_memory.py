"""Estimates and budgets against the allocations that PyTorch's profiler sees."""

import gc
from itertools import accumulate

import pytest
import torch

from silonorm.nn import per_sample
from silonorm.nn.inputs import InputSpec
from silonorm.nn.models.zoo import Architecture
from silonorm.nn.per_sample import MIB, measure_memory
from silonorm.nn.settings import ModelSettings


def peak_bytes(work):
    # What earlier tests left behind would be freed meanwhile, and count as negative.
    gc.collect()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(
    ("settings", "shape", "batch_size"),
    [
        ({}, (1, 64, 64), 32),
        ({"norm": "group"}, (1, 64, 64), 8),
        ({"name": "resnet18"}, (3, 64, 64), 16),
    ],
)
def test_the_estimate_is_near_a_real_steps_peak_and_not_below(settings, shape, batch_size):
    network = Architecture(ModelSettings(**settings), 10, InputSpec.of(shape)).build(seed=0).train()
    need = measure_memory(network, torch.rand(batch_size, *shape)[:2])
    peak = need.state + peak_bytes(lambda: network(torch.rand(batch_size, *shape)).sum().backward())
    assert peak <= need.of_step(batch_size, optimizer_buffers=0) < 1.6 * peak


def test_the_fishers_memory_keeps_to_its_budget(monkeypatch):
    network = Architecture(ModelSettings(), 10, InputSpec(1, (28, 28))).build(seed=0)
    batches = [(torch.rand(128, 1, 28, 28), torch.zeros(128).long())]
    assert peak_bytes(lambda: per_sample.diagonal_fisher(network, batches)) > 20 * MIB
    monkeypatch.setattr(per_sample, "MEMORY_BUDGET", 4 * MIB)
    assert peak_bytes(lambda: per_sample.diagonal_fisher(network, batches)) < 5 * MIB
