"""The methods paragraph credits the algorithm that ran."""

import json

import pytest

from silonorm.federation.local import run_locally
from silonorm.methods import METHODS
from silonorm.reports.methods_text import methods_paragraph
from silonorm.reports.published import published
from silonorm.results.schema import Results
from support import make_study


@pytest.fixture(scope="module")
def paragraph(tmp_path_factory):
    """Of one run of plain FedAvg, told as if it had had another method and other settings."""
    stored = json.dumps(run_locally(make_study(method="fedavg", rounds=1), tmp_path_factory.mktemp("run")))

    def told(name, settings=None, setup=None, **keys):
        summary = json.loads(stored) | {"method": name} | keys
        summary["settings"] = METHODS[name](**settings or {}).model_dump() if name in METHODS else {}
        for key, value in (setup or {}).items():
            old = summary["setup"].get(key)
            summary["setup"][key] = old | value if isinstance(old, dict) else value
        return methods_paragraph(published(Results(**summary)))

    return told


def test_only_a_plug_in_goes_without_credit(paragraph):
    assert [name for name in [*METHODS, "own:Method"] if "plug-in" in paragraph(name)] == ["own:Method"]


@pytest.mark.parametrize(
    ("name", "settings", "credit"),
    [
        ("fedavg", {}, "by FedAvg (McMahan"),
        ("bn_scaffold", {"correction": "additive"}, "by BN-SCAFFOLD (Quintana"),
        ("bn_scaffold", {"correction": "none"}, "by SCAFFOLD (Karimireddy"),
    ],
)
def test_the_published_form_is_no_variant(paragraph, name, settings, credit):
    assert credit in (text := paragraph(name, settings)) and "departed" not in text


ADAMW = {"kind": "adamw", "lr": 0.001, "momentum": 0.9, "weight_decay": 0, "clip": None}


@pytest.mark.parametrize(
    ("name", "settings", "setup", "words"),
    [
        ("bn_scaffold", {}, {}, "replaced by silonorm's renormalised one"),
        ("bn_scaffold", {"correction": "pooled"}, {}, "replaced by silonorm's pooled one"),
        ("bn_scaffold", {}, {"participation": 0.5}, "plain batch normalisation until"),
        ("scaffold", {}, {"optimizer": {"momentum": 0.9}}, "in place of steps times learning rate"),
        ("scaffold", {"personal": "head"}, {}, "as in FedPer"),
        ("scaffold", {}, {"optimizer": {"clip": 2}}, "norm of 2 after the correction"),
        ("fedavg", {}, {"norm": "group"}, "replaced by group normalisation"),
        ("fedavg", {}, {"server_optimizer": ADAMW}, "mean change with an optimiser"),
        ("fedbn", {}, {"optimizer": ADAMW}, "stepped with AdamW"),
        ("fixbn", {}, {}, "after the switch each gradient was clipped to a norm of 25"),
        ("fbn", {}, {}, "where the paper takes one"),
        ("hybrid_bn", {}, {}, "clipped to a norm of 10"),
        ("fedadp", {}, {"norm": "mix"}, "its share of the training"),
        ("fedbps", {"share": "auto"}, {}, "chosen in each round"),
        ("lg_fedavg", {}, {}, "no preliminary phase"),
        ("fedgkt", {}, {}, "chunk by chunk"),
    ],
)
def test_each_departure_is_named(paragraph, name, settings, setup, words):
    text = paragraph(name, settings, setup)
    assert "by a variant of" in text and words in text.partition("as follows: ")[2].partition("There were")[0]


def test_lockstep_says_how_it_normalised(paragraph):
    assert "In it, the sites pooled their batch statistics as in FedTAN" in paragraph("lockstep")
    assert "FedTAN" not in paragraph("lockstep", setup={"norm": "reference"})


def test_it_says_what_the_server_saw_and_how_scores_were_calibrated(paragraph):
    assert "the server saw each site's own updates and histograms" in paragraph("fedavg")
    assert "updates only as sums over 3 or more sites" in paragraph("fedavg", secure={"min_sites": 3})
    assert "feature maps, logits and labels of single images" in paragraph("fedgkt")
    assert "the server saw each site's own histograms of scores." in paragraph("local_only")
    assert "the server saw" not in paragraph("centralized")
    assert "were not calibrated" in paragraph("fedavg", recalibration=None)
    assert "by temperature scaling" in paragraph("fedavg", recalibration={"fitted": True})
    assert "corrected for the balancing" in paragraph("fedavg", recalibration={"fitted": False})
