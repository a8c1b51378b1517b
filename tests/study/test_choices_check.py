"""The check in `make lint` that no module outside `study/` makes a study's choices."""

import runpy

import pytest

from support import ROOT

faults = runpy.run_path(str(ROOT / "tools" / "check_choices.py"))["faults"]


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("dense = study.task == 'segmentation'", "the name 'segmentation'"),
        ("if name not in ('fedavg', 'mine'): pass", "the name 'fedavg'"),
        ("POOLED = {'centralized'}\nif name in POOLED: pass", "the name 'centralized'"),
        ("match task:\n  case 'multilabel': pass", "the name 'multilabel'"),
        ("isinstance(method, Lockstep)", "class Lockstep"),
        ("issubclass(kind, (int, methods.BNScaffold | str))", "class BNScaffold"),
        ("match method:\n  case Lockstep(): pass", "class Lockstep"),
        ("if study.privacy and study.privacy.secure: pass", "`secure`"),
        ("masked = self._study.sums == 'masked'", "`sums`"),
        ("[site for site in sites if study.most_in_a_sum > 1]", "`most_in_a_sum`"),
        ("title = 'Training' if study.rounds else 'Scoring'", "`rounds`"),
        ("scores_only = study.rounds == 0", "`rounds`"),
    ],
)
def test_each_kind_of_choice_is_caught(source, fault):
    [(line, found)] = faults(source)
    assert fault in found
    assert line == len(source.splitlines())


@pytest.mark.parametrize(
    "source",
    [
        "if policy.secure and results.secure: pass",
        "sums = SUMS[study.sums](site)",
        "if number == study.rounds: pass",
        "if not issubclass(found, Method): pass",
        "if split == 'test': name = 'fedavg'",
    ],
)
def test_what_chooses_nothing_passes(source):
    assert faults(source) == []
