"""`silonorm rehearse` and `silonorm run --kit` at provisioned sites, behind links that delay and fail."""

import json
import time
from contextlib import closing

import pytest

import silonorm
from flare.real_system import ADMIN, HOSPITALS, SERVER, RealSystem, change_json, hospital_study, rounds_of
from flare.unattended import Unattended
from silonorm.cli.main import main
from silonorm.study import write_study

pytestmark = [pytest.mark.flare, pytest.mark.timeout(900)]

A, B, C = HOSPITALS
DELAY, BITS_A_SECOND = 0.01, 100e6


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    with closing(
        RealSystem(tmp_path_factory.mktemp("real"), delay=DELAY, bits_a_second=BITS_A_SECOND)
    ) as system:
        system.give_digits(every=6)
        # FLARE's own patience with a silent site, cut from eleven minutes to seconds.
        change_json(
            system.kit(SERVER) / "local" / "resources.json.default",
            lambda resources: resources["servers"][0].update(heart_beat_timeout=15),
        )
        system.variables[SERVER] = {
            f"NVFLARE_DEAD_CLIENT_{name}": "1" for name in ("GRACE_PERIOD", "CHECK_LEAD_TIME")
        }
        system.start(SERVER, *HOSPITALS)
        yield system


def test_a_rehearsal_times_each_link_and_names_what_is_not_ready(system, tmp_path, monkeypatch):
    write_study(hospital_study("tried", [A, B, "hospital-d"]), tmp_path / "study.yaml")
    monkeypatch.setattr(system.links[A], "delay", 0.1)
    monkeypatch.setattr(system.links[A], "bits_a_second", 4e6)
    site_file = system.data / f"{B}.yaml"
    before = site_file.read_text()
    try:
        site_file.write_text(before.replace("policy: {", "policy: {methods: [fedavg], "))
        found = silonorm.rehearse(tmp_path / "study.yaml", kit=system.kit(ADMIN), out=tmp_path / "out")
    finally:
        site_file.write_text(before)

    slow, refusing, away = found["sites"].values()
    assert not found["ok"]
    assert (slow["problem"], slow["version"], slow["device"]) == (None, silonorm.__version__, "CPU")
    # A busy machine can only add to what the link takes.
    assert slow["link"]["round_trip_seconds"] >= 0.2
    assert all(slow["link"][f"{way}_bytes_a_second"] < 1.5 * 4e6 / 8 for way in ("down", "up"))
    assert found["forecast"]["slowest_site"] == A
    assert "does not allow the method bn_scaffold" in refusing["refusal"]
    assert "images" not in refusing
    assert "not connected" in away["problem"]


def test_a_secure_study_goes_through_faults_to_the_uninterrupted_model(system, capsys):
    """The short form of benchmarks/soak.py."""
    keys = {"method": "lockstep", "privacy": {"secure": True}, "evaluation": {"every": 10, "replicates": 0}}
    study = hospital_study("soak", HOSPITALS, rounds=90, **keys)
    with closing(Unattended(system, study)) as run:
        run.wait_for_round(5)
        run.half_cut_link(A, 1)
        assert main(run.words) == 2
        assert "Another command is already following" in capsys.readouterr().err
        run.wait_for_round(25)
        run.power_cut(C, 0)
        run.kill_command(0)
        run.wait_for_words(f"{C} came back, and needs a new job. Resuming (1 of 50)")
        run.wait_for_round(55)
        run.power_cut(SERVER, 0)
        assert run.finish() == 0, run.printed

    for words in ("Taking up the study", "The server was restarted. Resuming", ": ready (CPU)", " left\n"):
        assert words in run.printed
    assert "target_unreachable" not in run.printed
    assert [record["round"] for record in rounds_of(run.results)] == list(range(1, 91))
    assert system.gap_from_local(study, run.results) == 0
    assert not list(run.results.parent.glob("soak.job.json"))


def test_resuming_is_bounded_and_an_abort_is_obeyed(system):
    study = hospital_study("bounded", rounds=5)
    system.close_gate(B, study, 2)
    with closing(Unattended(system, study, "--max-resumes", "0")) as run:
        system.wait_at_gate(B)
        system.processes(B)[1].kill()
        assert run.finish() == 1
        assert "Giving up after 0 resumptions (--max-resumes)" in run.printed

        # A's update of round 4 is saved there, and is lost with the job.
        system.close_gate(B, study, 4)
        run.start()
        system.wait_at_gate(B)
        run.wait_until(lambda: any(system.kept(A, study).glob("state/000004-*")), f"{A} has trained")
        with system.admin() as admin:
            admin.abort(admin.running_job(study.name))
        system.open_gate(B)
        assert run.finish() == 1
        assert "Somebody aborted job" in run.printed

    with closing(Unattended(system, study, "--resume")) as run:
        assert run.finish() == 0, run.printed
    assert run.printed.count("Submitted job") == 3
    assert system.gap_from_local(study, run.results) == 0


def test_a_job_outlasts_an_outage_and_a_late_site_gets_its_test_and_its_model(system):
    study = hospital_study("outage", HOSPITALS, federation={"min_sites": 2, "round_timeout": 300})
    log = system.kit(SERVER) / "console.log"
    system.close_gate(A, study, 2)
    with closing(Unattended(system, study)) as run:
        system.wait_at_gate(A)
        run.wait_until(
            lambda: (
                f"{B}, {C}: ready" in run.printed
                and all(any(system.kept(name, study).glob("state/000002-*")) for name in (B, C))
            ),
            "the others have trained",
        )
        time.sleep(1)
        logged = len(log.read_text())
        for name in (B, C):
            system.links[name].cut(300)
        system.open_gate(A)
        run.wait_until(
            lambda: log.read_text()[logged:].count("Remove the dead Client") == 2, "FLARE gives both up"
        )
        time.sleep(3)
        system.links[B].cut(0)
        run.wait_for_round(3)
        time.sleep(3)
        system.links[C].cut(0)
        assert run.finish() == 0, run.printed

    assert run.printed.count("Submitted job") == 1
    assert [record["absent"] for record in rounds_of(run.results)] == [[], [], [C]]
    assert json.loads((run.results / "summary.json").read_text())["sites"][C]["metrics"]
    assert (system.kept(C, study) / "model.safetensors").exists()
