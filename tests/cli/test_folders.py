"""What `--out` does to a folder, and logs on a full disk."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from full_disk import files_of_at_most
from silonorm.core.errors import ConfigError
from silonorm.core.files import StorageError, append_json_line
from silonorm.results.folders import claim
from support import ROOT

KINDS = ("run", "comparison", "audit")
RELEASED = ROOT / "tests/formats/v1/comparison"
AN_AUDIT = '{"format": 1, "silonorm": "0.1.0"}'


def filled(folder, names, text="{}"):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_text(text)
    return folder


def visible(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    ("kind", "names", "text"),
    [
        ("run", ["summary.json"], "{}"),
        ("run", ["rounds.jsonl", "summary.json", "thesis.tex"], "{}"),
        ("run", [".silonorm-comparison", "comparison.json"], "{}"),
        ("comparison", ["comparison.json", "thesis.tex"], "{}"),
        ("audit", ["audit.json", "report.html"], "{}"),
        ("audit", ["audit.json", "report.html", "thesis.tex"], AN_AUDIT),
    ],
)
def test_a_file_with_one_of_our_names_does_not_make_a_folder_ours(tmp_path, kind, names, text, resume):
    folder = filled(tmp_path / "mine", names, text)
    with pytest.raises(ConfigError, match="holds files that are not"), claim(folder, resume, print, kind):
        pass
    assert sorted(path.name for path in tmp_path.rglob("*")) == sorted(["mine", *names])


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("run", lambda to: shutil.copytree(RELEASED / "runs/bn_scaffold/seed-0", to)),
        ("comparison", lambda to: shutil.copytree(RELEASED, to)),
        (
            "comparison",
            lambda to: filled(to, ["comparison.json", "comparison.csv", "runs.csv", "report.html"]),
        ),
        ("audit", lambda to: filled(to, ["audit.json", "report.html"], AN_AUDIT)),
    ],
)
def test_the_first_releases_folders_are_moved_aside(tmp_path, kind, make):
    before = visible(make(tmp_path / "out"))
    with claim(tmp_path / "out", False, print, kind):
        (moved,) = tmp_path.glob("out.*")
    assert (visible(moved), visible(tmp_path / "out")) == (before, [])


def test_a_copy_of_a_run_without_its_marker_can_be_resumed_but_is_never_moved(tmp_path):
    run = RELEASED / "runs/bn_scaffold/seed-0"
    folder = shutil.copytree(run, tmp_path / "out", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(ConfigError), claim(folder, False, print):
        pass
    with claim(folder, True, print):
        assert visible(folder) == visible(run)


@pytest.mark.parametrize("kind", KINDS)
def test_a_mount_point_keeps_earlier_results_in_subfolders(tmp_path, monkeypatch, kind):
    volume, rename = tmp_path / "volume", Path.rename
    (volume / "lost+found").mkdir(parents=True)

    def as_linux_does(path, target):
        if path == volume:
            raise OSError(errno.EBUSY, "Device or resource busy")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", as_linux_does)
    for turn in "123":
        with claim(volume, False, print, kind):
            assert not (volume / "report.html").exists()
            (volume / "report.html").write_text(turn)
    assert sorted(path.read_text() for path in volume.glob("earlier-*/report.html")) == ["1", "2"]
    assert list(tmp_path.iterdir()) == [volume]
    assert list(volume.rglob("lost+found")) == [volume / "lost+found"]
    with claim(next(volume.glob("earlier-*")), True, print, kind):
        pass


@pytest.mark.parametrize("name", ["file/out", "x" * 300])
def test_a_folder_that_cannot_be_made_is_refused_with_the_cause(tmp_path, name):
    (tmp_path / "file").touch()
    cause = "Cannot write results to .*(Not a directory|too long)"
    with pytest.raises(ConfigError, match=cause), claim(tmp_path / name, False, print):
        pass


def records(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_a_log_is_valid_straight_after_a_full_disk(tmp_path):
    log = tmp_path / "sent.jsonl"
    append_json_line(log, {"round": 1})
    with files_of_at_most(20), pytest.raises(StorageError, match="the disk is full"):
        append_json_line(log, {"round": 2})
    assert records(log) == [{"round": 1}]


@pytest.mark.parametrize(("left", "rounds"), [('{"round": 1}\n{"rou', [1, 3]), ('{"rou', [3]), ("", [3])])
def test_half_a_line_left_by_a_crash_swallows_no_record(tmp_path, left, rounds):
    log = tmp_path / "sent.jsonl"
    log.write_text(left)
    append_json_line(log, {"round": 3})
    assert records(log) == [{"round": number} for number in rounds]
