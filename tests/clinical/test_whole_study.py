"""The walk of docs/guide/mammography.md, by commands alone: four hospitals, on real FLARE."""

import csv
import io
import json
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest
from PIL import Image
from sklearn import metrics as sk

import silonorm
from evaluation.test_report import in_chromium
from flare.link import free_port
from pacs import HEIGHT, MARKERS, WIDTH, write_hospital
from reference_figures import assert_agrees, threshold_of
from silonorm.cli.main import main
from silonorm.flare.poc import ADMIN, SERVER, Poc
from support import ROOT

pytestmark = [pytest.mark.flare, pytest.mark.timeout(900)]

A, B, C, EXTERNAL = (f"hospital-{letter}" for letter in "abcd")
STUDY = f"""
name: screening
sites: [{A}, {B}, {C}]
test_sites: [{EXTERNAL}]
classes: [benign, malignant]
images: {{kind: mammogram, size: [48, 32]}}
method: lockstep
model: small_cnn
rounds: 60
local: {{batch_size: 8, balance: sampling, warmup_rounds: 10}}
evaluation: {{level: breast, subgroups: [density, Manufacturer], select_by: auc, every: 20, replicates: 100}}
privacy: {{secure: true}}
"""
RUN = Path("compared/runs/lockstep/seed-0")


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def json_of(path):
    return json.loads(Path(path).read_text())


class Walk:
    def __init__(self, capsys):
        self._capsys, self.poc = capsys, Poc(Path("poc/workspace"), print)
        self.alone, sites = Poc(Path("alone"), print), Path("sites")
        self.images = {
            A: write_hospital(sites, A, 1, 36, 0.2),
            B: write_hospital(sites, B, 2, 30, 0.5, "GE MEDICAL SYSTEMS", ["left", "right"]),
            C: write_hospital(sites, C, 3, 24, 0.3, "SIEMENS", ["LEFT", "Right breast"]),
            EXTERNAL: write_hospital(sites, EXTERNAL, 4, 20, 0.3, "Hologic", shares={"test": 1}),
        }
        Path("study.yaml").write_text(STUDY)

    def command(self, line):
        self._capsys.readouterr()
        status = main(line.split())
        out, self.progress = self._capsys.readouterr()
        assert status == 0, out + self.progress
        return out

    def kept(self, site, study="screening-lockstep-seed-0"):
        return self.poc.kits / site / "silonorm" / study

    def breasts(self, sites, split, keep=lambda image: True, **study):
        """Labels and scores by accession and side. Only the scores and splits are the product's word."""
        found = defaultdict(list)
        for site in sites:
            rows = {
                row["image"]: row for row in rows_of((self.kept(site, **study) / "scores.csv").read_text())
            }
            for image in self.images[site]:
                if rows[image.name]["split"] == split and keep(image):
                    key = image.accession, image.side, image.label == "malignant"
                    found[key].append(float(rows[image.name]["p_malignant"]))
        return {key: np.mean(scores) for key, scores in found.items()}


def pooled(breasts):
    return np.array([key[2] for key in breasts]), np.array([*breasts.values()])


def test_from_a_pacs_export_to_a_papers_tables_and_a_model_to_hand_over(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "custom"))
    walk = Walk(capsys)
    for site, images in walk.images.items():
        found = json.loads(walk.command(f"check sites/{site}.yaml --study study.yaml --json"))
        assert (found["ok"], found["images"], found["exams"]) == (True, len(images), len(images) // 4)

    table = walk.command("cohort study.yaml --site-configs sites --out cohort")
    try:
        walk.command(f"poc prepare --study study.yaml --site-configs sites --port {free_port()}")
        walk.command("poc start")
        connections = [each for process in walk.poc.processes() for each in process.net_connections()]
        assert {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        comparison = walk.command(
            f"compare study.yaml --kit {walk.poc.kits / ADMIN} --seeds 1 --out compared"
        )
    finally:
        walk.command("poc stop")
    assert not walk.poc.processes()
    evaluate_by_exam_on_flare(walk)

    check_cohort(walk, table)
    check_figures(walk)
    check_joining(walk, comparison)
    check_external_validation(walk)
    check_handover(walk)
    page = in_chromium(RUN / "report.html", tmp_path)
    assert {"Test figures", "Subgroups", "Patients and model", "Methods, to paste"} <= set(page["headings"])
    assert "on 120 images of 20 patients at 1 external site" in page["text"]
    check_nothing_identifies_a_patient_at(
        walk.poc.kits / SERVER, walk.alone.kits / SERVER, Path("cohort"), Path("compared"), Path("by-exam")
    )


def evaluate_by_exam_on_flare(walk):
    """All of POC mode's steps in one command, which leaves nothing behind."""
    line = f"poc --study study.yaml --site-configs sites --workspace alone --port {free_port()} --out by-exam"
    line += f" --evaluate {RUN} --set evaluation.level=exam --set sites=[{A}] --set test_sites=[]"
    line += " --set privacy.secure=false"
    Path("home").mkdir()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOME", str(Path("home").absolute()))
            assert "test exams" in walk.command(line)
        assert not walk.alone.processes()
    finally:
        walk.alone.stop()
    assert "Testing the model" in walk.progress
    assert "FINISHED:COMPLETED" in walk.progress
    assert not Path("home/.nvflare").exists()


def check_cohort(walk, printed):
    assert "warning: The site predicts the label" in printed
    for site, column in json_of("cohort/cohort.json")["sites"].items():
        exams = {image.accession: image for image in walk.images[site]}
        cancers = {image.accession for image in walk.images[site] if image.label == "malignant"}
        assert (column["patients"], column["exams"]) == (len({e.patient for e in exams.values()}), len(exams))
        assert column["classes"] == {"benign": len(exams) - len(cancers), "malignant": len(cancers)}
        assert column["characteristics"]["density"]["C"] == sum(e.density == "C" for e in exams.values())
        assert [*column["characteristics"]["vendor"].values()] == [len(exams)]
        assert column["age"][0] == pytest.approx(np.mean([exam.age for exam in exams.values()]), abs=0.051)


def check_figures(walk):
    summary, members = json_of(RUN / "summary.json"), (A, B, C)
    threshold = summary["threshold"]["probability"]
    labels, scores = pooled(walk.breasts(members, "validation"))
    assert threshold == pytest.approx(threshold_of(labels, scores, 0.9), abs=0.006)
    assert summary["metrics"]["auc"]["value"] > 0.75
    for found, sites in ((summary, members), (summary["external"], [EXTERNAL])):
        assert_agrees(
            found["metrics"] | found["calibration"], *pooled(walk.breasts(sites, "test")), threshold
        )
        for density in "BC":
            subgroup = walk.breasts(sites, "test", lambda image, density=density: image.density == density)
            assert_agrees(found["subgroups"]["density"][density], *pooled(subgroup), threshold)
    for site, vendor in {A: "Hologic", B: "GE", C: "Siemens"}.items():
        for found in (summary["sites"][site]["metrics"], summary["subgroups"]["Manufacturer"][vendor]):
            assert_agrees(found, *pooled(walk.breasts([site], "test")), threshold)

    exams = defaultdict(lambda: np.zeros(2))
    for (accession, _, label), score in walk.breasts([A], "test").items():
        exams[accession] = np.maximum(exams[accession], [label, score])
    assert_agrees(json_of("by-exam/summary.json")["metrics"], *np.array([*exams.values()]).T, threshold)


def check_joining(walk, printed):
    assert "Did joining help?" in printed
    records = {
        record["site"]: record["metrics"]["auc"] for record in json_of("compared/comparison.json")["joining"]
    }
    assert [*records] == [A, B, C]
    for site, record in records.items():
        joined, alone = (
            sk.roc_auc_score(*pooled(walk.breasts([site], "test", study=f"screening-{method}-seed-0")))
            for method in ("lockstep", "local_only")
        )
        assert record["difference"]["value"] == pytest.approx(joined - alone, abs=0.02)
    own = walk.kept(B, "screening-local_only-seed-0")
    walk.command(f"evaluate {walk.kept(B)} sites/{B}.yaml --against {own} --out at-home")
    assert json_of("at-home/summary.json")["against"]["metrics"]["auc"] == records[B]
    assert records[B]["difference"]["ci95"]


def check_external_validation(walk):
    walk.command(f"evaluate {RUN} sites/{EXTERNAL}.yaml --out validated")
    alone, in_the_study = json_of("validated/summary.json"), json_of(RUN / "summary.json")["external"]
    assert {key: alone[key] for key in in_the_study} == in_the_study
    assert "an evaluation" in Path("validated/report.html").read_text()


def check_handover(walk):
    from monai import bundle

    folder, breasts = Path("sites", EXTERNAL, "export").absolute(), walk.breasts([EXTERNAL], "test")
    threshold = json_of(RUN / "model.json")["threshold"]["probability"]
    rows = rows_of(walk.command(f"predict {RUN} {folder} --level breast --explain maps"))
    assert {
        (row["exam"], row["side"]): (float(row["p_malignant"]), row["above_threshold"]) for row in rows
    } == {
        key[:2]: (pytest.approx(score, abs=1e-5), "yes" if score >= threshold else "no")
        for key, score in breasts.items()
    }
    predicted = {
        row["image"]: float(row["p_malignant"]) for row in rows_of(walk.command(f"predict {RUN} {folder}"))
    }
    distances = []
    for image in sorted(walk.images[EXTERNAL], key=lambda image: predicted[str(folder / image.name)])[-16:]:
        picture = np.array(Image.open(f"maps/{image.name.removeprefix('ward7/')}.saliency.png"), dtype=int)
        assert picture.shape == (HEIGHT, WIDTH, 3)
        peak = np.unravel_index((picture[..., 0] - picture[..., 2]).argmax(), (HEIGHT, WIDTH))
        distances.append(np.hypot(*np.subtract(peak, image.mass)))
    assert np.median(distances) < 12

    walk.command(f"export {RUN} --format onnx --out model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    facts = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert (facts["classes"], facts["threshold"]["probability"]) == (["benign", "malignant"], threshold)
    batch = np.stack([silonorm.preprocess(path, **facts["preprocessing"]) for path in predicted])
    assert session.run(None, {"images": batch})[0][:, 1] == pytest.approx([*predicted.values()], abs=1e-5)
    assert "| Breasts (patients) |" in Path("model.card.md").read_text()

    walk.command(f"export {RUN} --format bundle --out bundle")
    settings = {"bundle_root": "bundle", "dataset_dir": str(folder)}
    bundle.run(config_file="bundle/configs/inference.json", **settings)
    by_monai = {
        path: float(score)
        for path, _, score in csv.reader(io.StringIO(Path("bundle/eval/predictions.csv").read_text()))
    }
    assert by_monai == pytest.approx(predicted, abs=1e-5)
    check_nothing_identifies_a_patient_at(
        Path("bundle/models"), Path("bundle/docs"), Path("model.onnx"), Path("model.card.md")
    )


def check_nothing_identifies_a_patient_at(*places):
    markers = [marker.lower().encode() for marker in MARKERS]
    files = [path for place in places for path in (place, *place.rglob("*")) if path.is_file()]
    assert files
    for path in files:
        contents = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents += [name.encode() + archive.read(name) for name in archive.namelist()]
        assert not [marker for marker in markers if any(marker in each.lower() for each in contents)], path
