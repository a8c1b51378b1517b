"""The package as users install it, away from the checkout."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from support import ROOT

pytestmark = pytest.mark.flare

OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
EXTRAS = ("tensorboard", "huggingface_hub", "onnx", "fire")


def call(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def git_url_of(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Everything"]):
        call("git", *command, folder=source)
    return f"git+{source.as_uri()}"


def test_silonorm_run_trains_through_flare(tmp_path):
    """From git, pip builds and installs the wheel, so this covers both ways to install."""
    source, environment = tmp_path / "source", tmp_path / "an environment"
    shutil.copytree(
        ROOT / "custom", source / "custom", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    packages = next(environment.glob("lib/*/site-packages"))
    # Its dependencies are this environment's, without the extras or the editable install.
    (dependencies := tmp_path / "dependencies").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(EXTRAS):
            (dependencies / path.name).symlink_to(path)
    (packages / "dependencies.pth").write_text(str(dependencies))
    call(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", git_url_of(source), folder=tmp_path)
    shutil.rmtree(source)
    assert call(python, "-c", "import silonorm; print(silonorm.__file__)", folder=tmp_path).startswith(
        str(packages)
    )
    assert (packages / "silonorm/flare/templates/hospital/resources.json").exists()

    settings = ["--set", "rounds=4", "--set", "simulate.sites=1"]
    printed = call(environment / "bin" / "silonorm", "run", *settings, folder=tmp_path)

    assert "all sites" in printed
    assert not (tmp_path / "results/bn_scaffold/tensorboard").exists()
    summary = json.loads((tmp_path / "results/bn_scaffold/summary.json").read_text())
    assert summary["status"] == "finished"
    assert summary["metrics"]["accuracy"]["value"] > 0.4


@pytest.mark.parametrize(("has_driver", "words"), [(False, []), (True, []), (False, ["TORCH_INDEX="])])
def test_make_asks_for_the_cpus_torch_only_without_a_gpu(has_driver, words, tmp_path):
    for name in ("grep", "true"):
        (tmp_path / name).symlink_to(shutil.which(name))
    if has_driver:
        (tmp_path / "true").rename(tmp_path / "nvidia-smi")
    command = [shutil.which("make"), "--dry-run", "install", f"VENV={tmp_path}/venv", *words]
    planned = subprocess.check_output(command, cwd=ROOT, env={"PATH": str(tmp_path)}, text=True)
    assert ("/whl/cpu" in planned) == (not has_driver and not words)
    assert "-r requirements.txt" in planned


@pytest.mark.parametrize(
    ("origin", "system", "chosen"),
    [("pyenv", "true", "true"), ("pyenv", "false", "python3"), ("conda", "true", "python3")],
)
def test_make_takes_the_systems_python_only_in_place_of_a_slow_build(origin, system, chosen, tmp_path):
    """`true` stands for a system's Python that can make an environment, and `false` for one that cannot."""
    (programs := tmp_path / origin).mkdir()
    for name in ("python3", "grep"):
        (programs / name).symlink_to(shutil.which(name))
    command = [shutil.which("make"), "--dry-run", "install", f"VENV={tmp_path}/new", f"SAME_VERSION={system}"]
    planned = subprocess.check_output(command, cwd=ROOT, env={"PATH": str(programs)}, text=True)
    assert f" {chosen} -m venv " in planned
