"""`silonorm poc`, which `make poc` calls."""

import json
import socket

import pytest

from flare.link import free_port
from silonorm.cli.main import main
from silonorm.core.errors import RunError
from silonorm.flare.poc import Poc, loopback_project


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
    monkeypatch.setattr("silonorm.flare.poc._PATIENCE_SECONDS", 0.01)
    assert main(["poc", "prepare", "--port", str(free_port())]) == 1
    assert "`nvflare poc prepare` failed" in capsys.readouterr().err


def test_a_server_that_never_listens_is_named(monkeypatch, tmp_path):
    poc = Poc(tmp_path, print)
    poc.kits.mkdir(parents=True)
    (tmp_path / "project.yml").write_text(json.dumps(loopback_project(["north"], free_port())))
    monkeypatch.setattr(poc, "_nvflare_poc", lambda *words, **variables: None)
    monkeypatch.setattr("silonorm.flare.poc._PATIENCE_SECONDS", 0)
    with pytest.raises(RunError, match="the server had not started"):
        poc.start()
