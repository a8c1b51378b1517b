"""SIGKILL the server or a site at random moments of one study, resume each time, and compare the final model
with an uninterrupted run's. Too slow for CI:

    PYTHONPATH=tests python tests/flare/kill_at_random.py --kills 20
"""

import argparse
import os
import random
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from nvflare.fuel.flare_api.api_spec import InternalError, JobNotRunning

from flare.real_system import HOSPITALS, SERVER, RealSystem, rounds_of, wait_until
from silonorm.federation.local_engine import run_locally
from silonorm.federation.server.checkpoint import has_checkpoint
from silonorm.flare.deploy.demo_sites import write_digit_sites
from support import final_model, largest_gap, make_study

SITES = HOSPITALS[:2]
ROUNDS_PER_KILL = 12


def kill_once(system, study, chance):
    """Submit the study, kill something, and bring the system back. Returns what was killed, and when."""
    folder = system.kept(SERVER, study)
    target_round = len(rounds_of(folder)) + chance.randint(1, 4)
    job_id = system.submit(study, resume=has_checkpoint(folder))
    with system.admin() as admin:
        wait_until(lambda: admin.session.get_job_meta(job_id)["status"] == "RUNNING", "the job runs")
    if chance.random() < 0.2:
        time.sleep(chance.uniform(0, 6))
    else:
        wait_until(lambda: len(rounds_of(folder)) >= target_round, f"round {target_round} is done")
        time.sleep(chance.uniform(0, 0.3))

    victim, whole_machine = chance.choice([SERVER, SERVER, *SITES]), chance.random() < 0.6
    if whole_machine:
        system.kill(victim)
    else:
        system.processes(victim)[1].kill()
    moment = f"with {len(rounds_of(folder))} rounds logged"
    if whole_machine:
        system.start(victim)
    if whole_machine and victim == SERVER:
        # FLARE lists the job as running for ever, though the sites drop it.
        wait_until(lambda: all(len(system.processes(site)) == 1 for site in SITES), "the sites drop the job")
        return f"all of {victim} {moment}"
    with system.admin() as admin:
        # As an administrator would, and quicker than the round's timeout.
        with suppress(InternalError, JobNotRunning):
            admin.session.abort_job(job_id)
        status = admin.wait(job_id)
    return f"{'all of' if whole_machine else 'the job process of'} {victim} {moment}: {status}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    chance = random.Random(arguments.seed)
    study = make_study(
        simulate=None,
        sites=SITES,
        seed=arguments.seed,
        rounds=ROUNDS_PER_KILL * (arguments.kills + 1),
        evaluation={"every": 3, "keep": "last", "replicates": 0},
    )
    with tempfile.TemporaryDirectory() as scratch, closing(RealSystem(Path(scratch))) as system:
        data = system.folder / "data"
        write_digit_sites(data, SITES, every=4)
        for name in SITES:
            (system.kit(name) / "local" / "site.yaml").symlink_to(data / f"{name}.yaml")
        system.start(SERVER, *SITES)
        for number in range(1, arguments.kills + 1):
            print(f"{number:2}. killed {kill_once(system, study, chance)}", flush=True)
        resume = has_checkpoint(system.kept(SERVER, study))
        status, results, error = system.finish(system.submit(study, resume=resume))
        if error:
            sys.exit(f"The last job ended as {status}: {error}")
        run_locally(study, system.folder / "uninterrupted", site_configs=data)
        gap = largest_gap(final_model(results), final_model(system.folder / "uninterrupted"))
    print(f"After {study.rounds} rounds, the largest difference from the uninterrupted model is {gap}")
    sys.exit(gap != 0)


if __name__ == "__main__":
    main()
