"""The rolling pull request, against a fake `gh` and a remote that is a folder."""

import json
import os
import sys

import pytest
import yaml

from tests.upgrade.stand_ins import ROOT, git, write, write_program, write_project
from tools.upgrade import pull_request, snapshot
from tools.upgrade.pull_request import BRANCH, EMAIL, MOST_BODY_BYTES, main, title

PIN = "vendor/llama.cpp/pin"
AWKWARD = "$(touch run) `touch run` \"; touch run\n'--repo' é"


def request(number, **fields):
    usual = {"state": "open", "title": AWKWARD, "headRefName": "work", "isCrossRepository": False}
    return usual | {"number": number, "author": {"is_bot": False}, "files": ["README.md"]} | fields


def ours(**fields):
    usual = {"headRefName": BRANCH, "author": {"is_bot": True}, "files": [PIN], "commits": [EMAIL, EMAIL]}
    return request(7, **usual | fields)


class GitHub:
    def __init__(self, file):
        self._file = file
        self.hold()

    def hold(self, *requests):
        self._file.write_text(json.dumps({"requests": requests, "changes": []}))

    @property
    def changes(self):
        return json.loads(self._file.read_text())["changes"]


@pytest.fixture
def github(tmp_path, monkeypatch):
    script = ROOT / "tests/upgrade/fake_gh.py"
    write_program(tmp_path / "bin/gh", f'#!/bin/sh\nexec "{sys.executable}" -IS "{script}" "$@"\n')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("FAKE_GH", str(tmp_path / "github.json"))
    return GitHub(tmp_path / "github.json")


@pytest.fixture
def project(tmp_path):
    root = write_project(tmp_path / "project", {str(snapshot.FILE): "{}"})
    git(root, "add", "--all")
    git(root, "commit", "--message", "Start")
    git(tmp_path, "init", "--bare", "remote")
    git(root, "remote", "add", "origin", tmp_path / "remote")
    return root


def publish(project, release, report=AWKWARD):
    trial = write(project.parent / "trial", {"report.md": report})
    snapshot.save(snapshot.Snapshot(release, "1.1.0", "abc", {}), trial / "api.json")
    main(project, ["publish", release, str(trial / "report.md"), str(trial / "api.json")])


CASES = {
    "nothing is open": ([], "propose"),
    "ours is open": ([ours()], "propose"),
    "a person changes something else": ([request(1)], "propose"),
    "a person changes the pin": ([ours(), request(1, files=[*map(str, range(200)), PIN])], "stand down"),
    "another bot changes the pin": ([request(1, files=[PIN], author={"is_bot": True})], "propose"),
    "a fork has our branch's name": ([ours(isCrossRepository=True, author={"is_bot": False})], "stand down"),
    "a person pushed to ours": ([ours(commits=[EMAIL, "someone@example.com"])], "stand down"),
    "this release was turned down": ([ours(state="closed", title=title("1.10.0"))], "stand down"),
    "an older one was turned down": ([ours(state="closed", title=title("1.9.5"))], "propose"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_newer_release_is_tried_unless_a_person_has_the_matter_in_hand(project, github, capsys, case):
    requests, action = CASES[case]
    github.hold(*requests)
    main(project, ["plan", "1.10.0"])
    printed = capsys.readouterr()
    assert (printed.out, printed.err.partition(":")[0]) == (
        "1.10.0\n" if action == "propose" else "\n",
        action,
    )
    assert github.changes == []


@pytest.mark.parametrize(("requests", "closed"), [([], []), ([ours()], [["pr", "close", "7"]])])
def test_ours_is_closed_once_the_pin_is_up_to_date(project, github, requests, closed):
    github.hold(*requests)
    assert pull_request.plan(project, "1.9.0") == ""
    assert [change["arguments"][:3] for change in github.changes] == closed


def test_one_pull_request_is_opened_and_then_rolled_forward(project, github):
    start, remote = git(project, "rev-parse", "HEAD"), project.parent / "remote"
    for release, requests, verb in [
        ("1.10.0", [], ["create", "--head", BRANCH]),
        ("1.11.0", [ours()], ["edit", "7"]),
    ]:
        git(project, "checkout", "--detach", start)
        github.hold(*requests)
        publish(project, release)
        assert github.changes == [
            {"arguments": ["pr", *verb, "--title", title(release), "--body-file", "-"], "input": AWKWARD},
            {"arguments": ["workflow", "run", "ci.yml", "--ref", BRANCH], "input": ""},
        ]
        assert git(remote, "log", "-1", "--format=%P %ae %ce", BRANCH) == f"{start} {EMAIL} {EMAIL}"
        assert git(remote, "show", f"{BRANCH}:{PIN}") == release
        changed = git(remote, "diff", "--name-only", start, BRANCH).split()
        assert changed == ["pyproject.toml", str(snapshot.FILE), PIN]
    assert git(project, "status", "--porcelain") == ""


def test_nothing_is_published_if_a_person_took_over_during_the_trial(project, github):
    github.hold(request(1, files=[PIN]))
    publish(project, "1.10.0")
    assert (github.changes, git(project, "ls-remote", "origin")) == ([], "")


def test_a_report_too_long_for_github_is_cut_and_says_so(project, github):
    publish(project, "1.10.0", "é line\n" * MOST_BODY_BYTES)
    body = github.changes[0]["input"]
    assert body.startswith("This report is cut short.")
    assert len(body.encode()) < 65_536


def test_a_release_that_is_not_a_version_is_refused(project, github):
    with pytest.raises(SystemExit, match="is not a release"):
        main(project, ["plan", f"1.10.0\n{AWKWARD}"])


def test_a_failure_of_gh_stops_the_plan(project, github, tmp_path):
    write_program(tmp_path / "bin/gh", "#!/bin/sh\necho rate limit >&2; exit 1\n")
    with pytest.raises(SystemExit, match="rate limit"):
        main(project, ["plan", "1.10.0"])


def test_no_workflow_writes_an_expression_into_a_script():
    workflows = [yaml.safe_load(path.read_text()) for path in (ROOT / ".github/workflows").iterdir()]
    scripts = [
        step.get("run", "") for each in workflows for job in each["jobs"].values() for step in job["steps"]
    ]
    assert any("pull_request publish" in script for script in scripts)
    assert [script for script in scripts if "${{" in script] == []
