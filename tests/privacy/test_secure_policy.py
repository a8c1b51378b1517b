"""What a hospital's own file demands of secure aggregation, at sites opened as real ones are."""

import json
from dataclasses import replace

import pytest
import torch

from silonorm.core.errors import RunError
from silonorm.federation.server.run import Run
from silonorm.federation.site.site import Site
from silonorm.privacy.masks import SiteKey, fingerprint
from support import make_study
from toys import Meddling

SECURE = {"secure": True}
SHARED_NOISE = {"method": "lockstep", "privacy": SECURE | {"unit": "image", "noise_multiplier": 1}}


def run(folder, policy, meddle=lambda site, request, handle: [handle(request)], endorser=None, **keys):
    """`policy` is site-1's, as typed."""
    study = make_study(
        **{"rounds": 1, "privacy": SECURE, "simulate": {"sites": 4, "data": {"limit": 120}}} | keys
    )
    transport = Meddling(study, folder / "server", meddle)
    for name in study.site_names:
        path = folder / f"{name}.yaml"
        path.write_text(f"images: a\nlabels: b.csv\npolicy: {policy if name == 'site-1' else {}}\n")
        own = folder / name / study.name
        transport.sites[name] = Site(study, name, own, site_file=path, simulated=False, endorser=endorser)
    with torch.random.fork_rng(devices=[]):
        return Run(study, folder / study.name, transport).run()


@pytest.mark.parametrize(
    ("policy", "keys", "cause"),
    [
        ("{secure: yes}", {"privacy": None}, "requires secure aggregation"),
        ("{secure: }", {"privacy": {"noise_multiplier": 1, "unit": "site"}}, "requires secure aggregation"),
        ("{secure: {min_sites: 5}}", {}, "a round has 4 sites, and its policy requires 5"),
        ("{secure: {peers: {site-2: %s}}}" % ("a" * 64), {}, "pinned no key for site-3, site-4"),
        ("{privacy: {}}", SHARED_NOISE, "requires privacy.colluders: 3"),
        ("{privacy: {colluders: 2}}", SHARED_NOISE, "requires privacy.colluders: 2"),
        ("{privacy: {colluders: 0, unit: patient}}", SHARED_NOISE, "requires privacy.unit: patient"),
    ],
)
def test_a_site_refuses_before_it_trains(policy, keys, cause, tmp_path):
    with pytest.raises(RunError, match=f"Preparing the sites failed. site-1: .*{cause}"):
        run(tmp_path, policy, **keys)


def test_a_site_stays_out_of_a_group_that_has_become_too_small_for_it(tmp_path):
    def without_site_5(site, request, handle):
        return [] if (site, request.header.kind) == ("site-5", "train") else [handle(request)]

    keys = {"simulate": {"sites": 5, "data": {"limit": 120}}, "federation": {"min_sites": 3}}
    summary = run(tmp_path, "{secure: {min_sites: 5}}", without_site_5, **keys)
    assert [absence["site"] for absence in summary["absences"]] == ["site-5", "site-1"]
    assert "it requires 5" in summary["absences"][1]["cause"]


class ByName:
    def endorse(self, statement):
        return {"signed": statement}

    def is_endorsed(self, site, statement, endorsement):
        return endorsement == {"signed": statement}


@pytest.mark.parametrize("guard", ["pinned", "signed"])
def test_a_key_that_the_server_swaps_is_refused(guard, tmp_path):
    pins = {f"site-{n}": fingerprint(SiteKey(tmp_path / f"site-{n}.key").public) for n in (2, 3, 4)}
    policy, endorser = (
        (json.dumps({"secure": {"peers": pins}}), None) if guard == "pinned" else ("{}", ByName())
    )

    def swapping(site, request, handle):
        reply = handle(request)
        if (site, reply.header.kind) == ("site-3", "present"):
            offer = reply.header.offer.model_copy(update={"key": SiteKey(tmp_path / "server.key").public})
            reply = replace(reply, header=reply.header.model_copy(update={"offer": offer}))
        return [reply]

    assert run(tmp_path, policy, endorser=endorser)["status"] == "finished"
    with pytest.raises(
        RunError, match=f"site-1.*: the key that it was given for site-3 is not (the )?{guard}"
    ):
        run(tmp_path, policy, swapping, endorser, name="swapped")


def test_one_site_that_hides_its_counts_hides_all_and_does_not_give_them_if_asked(tmp_path):
    summary = run(tmp_path, "{secure: {hide_counts: true}}")
    assert all(site["counts_hidden"] and not site["metrics"] for site in summary["sites"].values())

    def asking_outright(site, request, handle):
        if request.header.kind == "evaluate":
            request = replace(request, header=request.header.model_copy(update={"hold": False}))
        return [handle(request)]

    with pytest.raises(RunError, match="site-1: it was asked for its own counts, which it keeps back"):
        run(tmp_path, "{secure: {hide_counts: true}}", asking_outright, name="outright")
