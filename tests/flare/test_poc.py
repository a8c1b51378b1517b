"""`silonorm poc`, which `make poc` calls."""

import os
import socket
import subprocess

import psutil
import pytest

from flare.real_system import free_port
from silonorm.cli.main import main
from silonorm.federation.local_engine import run_locally
from silonorm.flare.deploy.demo_sites import write_digit_sites
from silonorm.flare.deploy.poc import Poc
from silonorm.study import write_study
from support import final_model, largest_gap, make_study


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_a_taken_port_is_named_and_its_holder_is_left_alone(capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert main(["poc", "--port", str(port)]) == 2
        socket.create_connection(("127.0.0.1", port), timeout=30).close()
    assert f"Port {port} cannot be used" in capsys.readouterr().err
    assert not (tmp_path / "poc").exists()


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["start"], "Run the prepare step"),
        (["submit"], "Run the start step"),
        (["follow"], "Run the submit step"),
        (["fetch"], "Run the submit step"),
        (["prepare", "--workspace", "with space"], "without spaces"),
        (["prepare", "--workspace", "."], "not a POC workspace"),
        (["prepare", "--site-configs", "nowhere"], "site-1.yaml is missing"),
    ],
)
def test_a_step_that_cannot_run_says_what_to_do(words, remedy, capsys, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert main(["poc", *words]) == 2
    assert remedy in capsys.readouterr().err


def test_a_flare_command_that_does_not_return_in_time_fails_the_step(monkeypatch, capsys):
    monkeypatch.setattr("silonorm.flare.deploy.poc._START_SECONDS", 0)
    monkeypatch.setattr("silonorm.flare.deploy.poc._GRACE_SECONDS", 0.01)
    assert main(["poc", "prepare", "--port", str(free_port())]) == 1
    assert "`nvflare poc prepare` failed" in capsys.readouterr().err


@pytest.mark.flare
@pytest.mark.timeout(900)
def test_poc_mode_gives_the_local_engines_model_on_loopback_and_leaves_nothing_running(tmp_path):
    study = make_study(simulate=None, sites=["north", "south"])
    write_study(study, tmp_path / "study.yaml")
    write_digit_sites(tmp_path / "sites", study.sites, every=6)
    (tmp_path / "home").mkdir()
    command = [
        "silonorm",
        "poc",
        "--study",
        "study.yaml",
        "--site-configs",
        "sites",
        "--port",
        str(free_port()),
    ]
    poc = Poc(tmp_path / "poc/workspace", print)
    environment = os.environ | {"HOME": str(tmp_path / "home")}
    try:
        run = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        progress, listening = "", set()
        for line in run.stderr:
            progress += line
            if line.startswith("Submitted"):
                listening = listening_addresses(poc.processes())
        printed = run.communicate()[0]
        left_running = poc.processes()
    finally:
        poc.stop()

    assert run.returncode == 0, progress
    assert "FINISHED:COMPLETED" in progress
    assert "Round 1/3" in progress
    assert "all sites" in printed
    assert listening == {"127.0.0.1"}
    assert not left_running
    assert not (tmp_path / "home/.nvflare").exists()
    run_locally(study, tmp_path / "local", site_configs=tmp_path / "sites")
    assert largest_gap(final_model(tmp_path / "results/bn_scaffold"), final_model(tmp_path / "local")) <= 1e-5


def listening_addresses(processes):
    connections = [connection for process in processes for connection in process.net_connections()]
    return {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
