"""Which GPU a site takes, and what it says when it has none. The driver's answers are made up."""

import pytest
import torch

from silonorm.core.errors import ConfigError
from silonorm.federation.local import run_locally
from silonorm.training.device import choose_device, take_place, why_no_gpu
from support import make_study

V100, A100 = (7, 0), (8, 0)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def with_gpus(*capabilities, nvidia_smi=None, cuda="13.0"):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla V100")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_120", "compute_120"])
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
        if nvidia_smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}")
            (tmp_path / "nvidia-smi").chmod(0o755)

    return with_gpus


def test_sites_and_jobs_that_share_a_machine_are_spread_over_the_gpus_that_torch_can_use(machine, tmp_path):
    machine(A100, V100, A100)
    held = [take_place(tmp_path) for _ in range(3)]
    assert [str(choose_device("auto", place)) for place, _ in held] == ["cuda:0", "cuda:2", "cuda:0"]
    held[1][1].close()
    assert take_place(tmp_path)[0] == 1
    assert [str(choose_device(name, 0)) for name in ("cuda:2", "cpu")] == ["cuda:2", "cpu"]
    with pytest.raises(ConfigError, match="it can use cuda:0, cuda:2"):
        choose_device("cuda:1")


@pytest.mark.parametrize(
    ("gpus", "keys", "reason"),
    [
        ([V100], {}, "no code for a GPU as old as its Tesla V100"),
        ([], {"nvidia_smi": "echo 535.104.05"}, "driver 535.104.05 may be too old for torch's CUDA 13.0"),
        ([], {"nvidia_smi": "echo 580.65", "cuda": None}, "a build for the CPU alone"),
        ([], {"nvidia_smi": "echo Failed to initialize NVML; exit 18"}, "fails: Failed to initialize NVML"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained(machine, gpus, keys, reason):
    machine(*gpus, **keys)
    assert choose_device("auto").type == "cpu"
    assert reason in why_no_gpu()
    with pytest.raises(ConfigError, match=reason):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("device", "nvidia_smi", "is_told"),
    [("auto", "echo 535.1", True), ("cpu", "echo 535.1", False), ("auto", None, False)],
)
def test_the_coordinator_hears_of_a_site_that_falls_back_on_its_cpu(
    machine, tmp_path, device, nvidia_smi, is_told
):
    machine(nvidia_smi=nvidia_smi)
    said = []
    run_locally(make_study(rounds=1, device=device), tmp_path / "run", progress=said.append)
    assert ("driver 535.1 may be too old" in "\n".join(said)) == is_told
