import json
import math

import pytest
from ruamel.yaml import YAML

from silonorm.core.errors import ConfigError
from silonorm.core.settings import read_yaml, validate
from silonorm.data.site_file import read_site_file
from silonorm.study import Study, load_study, write_study
from silonorm.study.preflight import check_study
from support import ROOT


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8", **options):
        (tmp_path / "study.yaml").write_bytes(text.encode(encoding))
        return load_study(tmp_path / "study.yaml", overrides, **options)

    return load


def test_an_empty_file_is_bn_scaffold_on_the_digits(load):
    study = load("")
    assert (study.name, study.method.name, study.simulate.data.kind) == (
        "bn_scaffold",
        "bn_scaffold",
        "digits",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("round: 3", "unknown key 'round'. Did you mean 'rounds'?"),
        ("local: {batchsize: 3}", "unknown key 'local.batchsize'. Did you mean 'batch_size'?"),
        (
            "method: {name: bn_scaffold, corection: additive}",
            "'method.corection'. Did you mean 'correction'?",
        ),
        ("method: {name: fedavg, correction: additive}", "unknown key 'method.correction'"),
        ("simulate: {partition: {knd: iid}}", "'simulate.partition.knd'. Did you mean 'kind'?"),
        ("method: bn-scaffold", "Did you mean 'bn_scaffold'?"),
        ("model: resnet-18", "Did you mean 'resnet18'?"),
        ("evaluation: {select_by: AUROC}", "unknown metric 'AUROC'"),
        ("rounds: many", "rounds is 'many', but it should be a valid integer."),
        ("local: {lr: -1}", "local.lr is '-1', but it should be greater than 0."),
        ("local: {lr: nan}", "finite"),
        ("local: {steps: 1, epochs: 1}", "steps or epochs, not both"),
        ("rounds: 1\nrounds: 2", 'line 2: not valid YAML: found duplicate key "rounds".'),
        ("local:\n\tlr: 1", "Indent with spaces"),
        ("- rounds", "must hold `key: value` lines"),
        ("sites: [a, a]", "'a' is listed twice"),
        ("sites: [../a]", "also names a folder"),
        ("sites: [a]\nsimulate: {sites: 2}", "`simulate` or `sites`, not both"),
        ("format: 3", "up to format 2"),
        ("#" * (1 << 20) + "\n", "1 MiB limit"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
            "100,000 values",
        ),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert message in str(caught.value)


def test_all_problems_come_at_once(load):
    with pytest.raises(ConfigError) as caught:
        load("rouds: 3\nlocal: {lr: 0, optimizer: adam}\nsimulate: {sites: 12}", check=check_study)
    for cause, problem in zip(("local.lr", "'rouds'", "12 sites", "sgd"), caught.value.problems, strict=True):
        assert cause in problem

    with pytest.raises(ConfigError) as caught:
        load(
            "rouds: 3\nmodel: {pretrained: w.pth}\nsimulate: {data: {kind: npz, path: x.npz}}",
            check=check_study,
        )
    for cause, problem in zip(
        ("w.pth does not", "x.npz does not", "'rouds'"), caught.value.problems, strict=True
    ):
        assert cause in problem


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_values_stay_as_typed_however_the_file_was_saved(load, encoding, caplog):
    study = load("classes: [no, 007, bénin]\r\nlocal: {lr: 1e-3}\r\nseed: 010\r\n", encoding=encoding)
    assert (study.classes, study.local.lr, study.seed) == (("no", "007", "bénin"), 0.001, 10)
    assert ("Save it as UTF-8" in caplog.text) == (encoding == "cp1252")


def test_names_that_look_like_numbers_stay_text(load):
    study = load("name: 010\ndataset: no\nclasses: [1.10, 1e3, true, 2024-13-45]\nmodel: {freeze:[0, 1.0]}")
    assert (study.name, study.dataset, study.model.freeze) == ("010", "no", ("0", "1.0"))
    assert study.classes == ("1.10", "1e3", "true", "2024-13-45")


def test_merged_keys_and_python_tags_are_read(load):
    study = load("model: {arguments: {a: &a {p: 1, q: 1}, b: {<<: *a, q: !!python/tuple [2]}, null: 3}}")
    assert study.model.arguments == {"a": {"p": 1, "q": 1}, "b": {"p": 1, "q": [2]}, "null": 3}


def test_arguments_take_yamls_types_and_quoted_ones_stay_text(load, tmp_path):
    typed = {"yes": True, "Off": False, "true": True, "3": 3, "1e-3": 0.001, "1.10": 1.1, "~": None, "y": "y"}
    texts = ["off", "oFF", "010", "08", "0o7", "1.10", "1e3", "1:30", "null", "", "a:[b"]
    study = load(f"model: {{arguments: {{typed: [{', '.join(typed)}], 1: {{no: {texts}}}}}}}")
    write_study(study, tmp_path / "copy.yaml")
    as_yaml_1_1 = "%YAML 1.1\n---\n" + (tmp_path / "copy.yaml").read_text()
    for copy in (
        study,
        load_study(tmp_path / "copy.yaml"),
        validate(Study, YAML(typ="safe").load(as_yaml_1_1), None, "YAML 1.1"),
        validate(Study, json.loads(study.model_dump_json()), None, "a checkpoint"),
    ):
        assert repr(copy.model.arguments) == repr({"typed": list(typed.values()), "1": {"no": texts}})
    assert load("", "model.arguments.a='5'", "model.arguments.b=5").model.arguments == {"a": "5", "b": 5}


def test_whatever_is_written_reads_back(load, tmp_path):
    texts = [
        "a b",
        "it's",
        '"',
        "a\\b",
        "a: #b",
        "a\nb\n",
        "ü\xa0\x85\u2028\x7f😀",
        "```",
        "Null",
        "<<",
        "a\n",
    ]
    arguments = {"texts": texts, "0": [[], {}, [{"a": [1e-5, None], "b": {}}]], "limit": [-math.inf, 10**20]}
    study = load("").changed({"model.arguments": arguments})
    write_study(study, tmp_path / "copy.yaml")
    assert repr(load_study(tmp_path / "copy.yaml").model.arguments) == repr(arguments)


def test_null_leaves_a_key_of_any_section_open(load):
    text = "task: segmentation\nsimulate: {data: null, partition: null}\nlocal: {lr: null}"
    assert load(text) == load("task: segmentation")


def test_the_keys_on_offer_are_those_for_users(load):
    with pytest.raises(ConfigError, match=r"Choose from: format, .*, device, compute\.$"):
        load("zzz: 1")


def test_overrides(load):
    text = "method: {name: bn_scaffold, correction: additive}\nmodel: resnet18\nlocal: {steps: 5, lr: 0.2}"
    study = load(text, "method.name=fedavg", "local.epochs=2", "model.stem=small", "images.size=[4, 6]")
    assert (study.name, study.model.name, study.model.stem, study.images.size) == (
        "fedavg",
        "resnet18",
        "small",
        (4, 6),
    )
    assert (study.local.steps, study.local.epochs, study.local.lr) == (None, 2, 0.2)
    with pytest.raises(ConfigError, match="not KEY=VALUE"):
        load("", "rounds")


def test_paths_start_from_the_file_and_overrides_from_here(load, tmp_path, monkeypatch):
    (tmp_path / "else where").mkdir()
    monkeypatch.chdir(tmp_path / "else where")
    study = load("simulate: {data: {kind: npz, path: my data\\a.npz}}", "model.pretrained=w: 1.pth")
    assert study.simulate.data.path == tmp_path / "my data" / "a.npz"
    assert study.model.pretrained == tmp_path / "else where" / "w: 1.pth"


def test_a_study_cannot_read_the_environment(load, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    assert load("model: {pretrained: $TOKEN/w.pth}").model.pretrained == tmp_path / "$TOKEN" / "w.pth"
    with pytest.raises(ConfigError, match="take no variables") as caught:
        load("model: {pretrained: $TOKEN/w.pth}", check=check_study)
    assert "secret" not in str(caught.value)
    assert load("model: {pretrained: ~nobody-here/w}").model.pretrained == tmp_path / "~nobody-here" / "w"


@pytest.mark.parametrize("pretrained", ["imagenet", "w.safetensors", "null"])
def test_a_written_study_reads_back_the_same_from_another_folder(load, tmp_path, pretrained):
    study = load(
        f"model: {{name: 'a.b:C', pretrained: {pretrained},\n"
        "  arguments: {depth: 3, act: relu, sizes: [1, 2.5]}}\n"
        "classes: ['null', '1']\nsimulate: {data: {kind: npz, path: a.npz}, partition: {sizes: [1, 3]}}"
    )
    write_study(study, tmp_path / "deep" / "er" / "copy.yaml")
    assert load_study(tmp_path / "deep" / "er" / "copy.yaml") == study
    assert study.model.arguments == {"depth": 3, "act": "relu", "sizes": [1, 2.5]}


@pytest.mark.parametrize("path", sorted((ROOT / "studies").rglob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_study_is_valid(path):
    if "images" in (keys := read_yaml(path)) and "labels" in keys:
        assert read_site_file(path).labels
    else:
        assert load_study(path).site_names
