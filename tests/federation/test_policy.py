"""A real site has the last word, and tells the server nothing private."""

import sys

import pytest

from silonorm.core.errors import RunError
from silonorm.federation.local import LocalTransport
from silonorm.federation.server.run import Run
from silonorm.federation.site.site import Site
from support import make_study

REAL = {"simulate": None, "sites": ["north"]}


def refusal(tmp_path, policy="{}", **keys):
    """The error that the server gets from a real site whose data do not exist."""
    (tmp_path / "site.yaml").write_text(f"images: SECRET\nlabels: SECRET.csv\npolicy: {policy}")
    study = make_study(**REAL | keys)
    transport = LocalTransport(study, tmp_path)
    transport.sites = {
        name: Site(study, name, tmp_path / name, site_file=tmp_path / "site.yaml", simulated=False)
        for name in study.site_names
    }
    with pytest.raises(RunError) as caught:
        Run(study, tmp_path / "run", transport).run()
    return str(caught.value)


@pytest.mark.parametrize(
    ("policy", "keys", "cause"),
    [
        ("{methods: [silobn]}", {}, "does not allow the method bn_scaffold"),
        ("{models: [resnet18]}", {}, "does not allow the model small_cnn"),
        ("{datasets: [screening]}", {"dataset": "biopsies"}, "does not allow the data set biopsies"),
        ("{datasets: [screening]}", {}, "does not allow the data set"),
        (
            "{}",
            {"model": {"name": "resnet18", "arguments": {"weights": "DEFAULT"}}},
            "model.arguments.weights",
        ),
        (
            "{}",
            {"sites": None, "simulate": {"data": {"kind": "folder", "path": "/"}}},
            "only the data in its own",
        ),
    ],
)
def test_the_policy_refuses_before_any_data_are_read(tmp_path, policy, keys, cause):
    assert cause in refusal(tmp_path, policy, **keys)


@pytest.mark.parametrize(
    ("value", "listed", "is_allowed"),
    [
        *(
            (value, None, True)
            for value in (3, 0.5, None, True, "batch", "leaky_relu", [1, {"kind": "gelu"}])
        ),
        *((value, None, False) for value in ("/etc/passwd", "..", "~", "a.pt", "s3:bucket", "startup")),
        ([1, {"file": "x/y"}], None, False),
        ({"/a/key": 1}, None, False),
        ("/models/a.pt", "[/models/a.pt, /models/b.pt]", True),
        ("/models/A.pt", "/models/a.pt", False),
        ("batch", "[group]", False),
        (64, "[32, 64]", True),
        (128, "[32, 64]", False),
        (False, "[false]", True),
        ("/anywhere", "any", True),
    ],
)
def test_outside_code_gets_no_path_that_the_site_has_not_listed(
    tmp_path, monkeypatch, value, listed, is_allowed
):
    (tmp_path / "startup").mkdir()
    monkeypatch.chdir(tmp_path)
    arguments = f"{{given: {listed}}}" if listed else "{}"
    policy = f"{{models: [small_cnn, 'json:dumps'], losses: ['json:dumps'], arguments: {arguments}}}"
    code = {"name": "json:dumps", "arguments": {"given": value}}
    for key, keys in (("model", {"model": code}), ("local.loss", {"local": {"loss": code}})):
        message = refusal(tmp_path, policy, **keys)
        assert (f"does not allow {key}.arguments.given to be" not in message) == is_allowed
        assert ("policy" not in message) == is_allowed


def test_a_study_cannot_make_a_site_import_code(tmp_path, monkeypatch):
    (tmp_path / "uninvited.py").write_text("class Net: ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert "does not allow the model uninvited:Net" in refusal(tmp_path, model="uninvited:Net")
    assert "uninvited" not in sys.modules


def test_what_the_policy_allows_goes_on_to_the_data_whose_names_stay_at_the_site(tmp_path):
    policy = "{methods: [bn_scaffold], models: ['toys:Smooth'], datasets: [screening]}"
    message = refusal(tmp_path, policy, model="toys:Smooth", dataset="screening")
    assert "policy" not in message
    assert "SECRET" in (tmp_path / "north" / "errors.log").read_text()
    assert not [
        path for path in (tmp_path / "run").rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()
    ]
