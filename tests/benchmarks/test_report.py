"""The arithmetic behind the published figures, and what a run in pieces keeps."""

from xml.etree import ElementTree

import pytest

from benchmarks import report, results
from benchmarks.harness import Goal, discover
from benchmarks.results import Result, geometric_mean


def result(figure="tokens/s", **values):
    return Result("a model", {name: [{figure: value} for value in runs] for name, runs in values.items()})


def test_an_interval_is_students_on_the_logarithms():
    estimate = geometric_mean([1, 2, 4])
    assert (estimate.value, *estimate.interval) == pytest.approx((2, 0.3574, 11.19), rel=0.01)


def test_ratios_are_paired_so_that_drift_cancels():
    estimate = result(ours=[20, 200, 60], theirs=[10, 100]).ratio("theirs", "tokens/s")
    assert (estimate.value, *estimate.interval) == pytest.approx((2, 2, 2))


@pytest.mark.parametrize(
    ("bound", "verdict"),
    [
        ({"at_least": 1.2}, ("fast", True, True)),
        ({"at_least": 1.99}, ("fast", True, False)),
        ({"at_least": 3}, ("fast", False, True)),
        ({"at_most": 3}, ("slow", False, True)),
    ],
)
def test_a_goal_is_judged_against_its_hardest_rival(bound, verdict):
    measured = result(ours=[20, 21, 19.5], fast=[10, 10, 10], slow=[1, 1, 1])
    judged = measured.judge(Goal("tokens/s", ["slow", "fast"], **bound))
    assert (judged.rival, judged.met, judged.certain) == verdict


def test_a_goal_is_not_judged_without_one_of_its_rivals():
    assert result(ours=[2], slow=[1]).judge(Goal("tokens/s", ["slow", "fast"], at_least=1)) is None


def test_publishing_one_workload_keeps_the_others_and_the_prose(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    page = tmp_path / "performance.md"
    page.write_text(report.PAGE.read_text() + "The last word.\n")
    for name, ours in [("one-stream", 111), ("eight-streams", 222), ("one-stream", 333)]:
        result(ours=[ours], **{"bare C++ loop": [1000], "llama-server": [100]}).save(name)
        report.publish(discover().values(), page)
    text = page.read_text().replace("\N{MULTIPLICATION SIGN}", "x")
    assert "|One stream|tokens/s|3.33x||bare C++ loop: **0.333x**, for at least 0.97x|" in text
    assert "|Eight streams|tokens/s|2.22x|||" in text
    assert (text[:13], text[-15:]) == ("# Performance", "The last word.\n")
    assert {"222", "333"} <= set(ElementTree.parse(page.with_suffix(".svg")).getroot().itertext())


def test_every_workload_imports_with_the_development_dependencies():
    assert {"one-stream", "embed", "server"} <= discover().keys()
