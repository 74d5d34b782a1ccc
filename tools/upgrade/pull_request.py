"""Keeps one rolling pull request that moves the pin. .github/workflows/upgrade.yml runs it.

`plan` prints the release to try, or nothing. `publish` proposes one that was tried.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tools.upgrade import pin
from tools.upgrade.audit import adopt
from tools.upgrade.commands import UpgradeError, output

BRANCH = "upgrade-llama-cpp"
AUTHOR = "github-actions[bot]"
EMAIL = f"41898282+{AUTHOR}@users.noreply.github.com"
MOST_BODY_BYTES = 60_000  # GitHub refuses a body of more than 65,536 characters.


@dataclass(frozen=True)
class Decision:
    action: Literal["propose", "close", "stand down"]
    reason: str
    ours: str | None = None
    """The number of the rolling pull request, if it is open."""


def title(release: str) -> str:
    return f"Upgrade llama.cpp to that of {pin.PACKAGE} {release}"


def decide(root: Path, release: str) -> Decision:
    """Reasons name pull requests by number alone: their text is a stranger's, and has no place in a log."""
    ours = None
    for request in _list(root, "--state", "open"):
        number = str(request["number"])
        if _is_ours(request):
            ours = number
        elif not request["author"].get("is_bot") and pin.FILE.as_posix() in _files(root, number):
            return Decision("stand down", f"#{number} already changes the pin")
    if ours and _has_a_persons_commits(root, ours):
        return Decision("stand down", f"a person has pushed to #{ours}")
    if pin.order(release) <= pin.order(pinned := pin.read(root)):
        return Decision("close" if ours else "stand down", f"the pin, {pinned}, is up to date", ours)
    if not ours:
        for request in _list(root, "--state", "closed", "--head", BRANCH):
            if _is_ours(request) and request["title"] == title(release):
                return Decision("stand down", f"{release} was turned down in #{request['number']}")
    return Decision("propose", f"{release} is newer than the pin, {pinned}", ours)


def plan(root: Path, release: str) -> str:
    decision = _announced(decide(root, release))
    if decision.action == "close":
        comment = f"Closed, because {decision.reason}."
        output("gh", "pr", "close", str(decision.ours), "--comment", comment, folder=root)
    return release if decision.action == "propose" else ""


def publish(root: Path, release: str, report: Path, snapshot: Path) -> None:
    """The trial ran code from elsewhere, so only these two files are taken from it, and as data."""
    # The lease is taken before the decision, so a push that the decision did not see makes ours fail.
    lease = output("git", "ls-remote", "origin", f"refs/heads/{BRANCH}", folder=root).partition("\t")[0]
    decision = _announced(decide(root, release))  # Again, because a trial takes long.
    if decision.action != "propose":
        return
    adopt(root, release, snapshot)
    identity = ["-c", f"user.name={AUTHOR}", "-c", f"user.email={EMAIL}"]
    output("git", *identity, "commit", "--all", "--message", title(release), folder=root)
    target = f"refs/heads/{BRANCH}"
    output("git", "push", f"--force-with-lease={target}:{lease}", "origin", f"HEAD:{target}", folder=root)
    verb = ["edit", decision.ours] if decision.ours else ["create", "--head", BRANCH]
    output("gh", "pr", *verb, "--title", title(release), "--body-file", "-", folder=root, given=_body(report))
    # What a workflow's own token pushes starts no other workflow.
    output("gh", "workflow", "run", "ci.yml", "--ref", BRANCH, folder=root)


def newest_release() -> str:
    listing = output(sys.executable, "-m", "pip", "index", "versions", "--json", pin.PACKAGE)
    return str(json.loads(listing)["latest"])


def _announced(decision: Decision) -> Decision:
    print(f"{decision.action}: {decision.reason}", file=sys.stderr)
    return decision


def _list(root: Path, *filters: str) -> Any:
    fields = "number,title,author,headRefName,isCrossRepository"
    return json.loads(output("gh", "pr", "list", *filters, "--limit", "1000", "--json", fields, folder=root))


def _is_ours(request: dict[str, Any]) -> bool:
    """A fork may have a branch of the same name, and a person may open a pull request from ours."""
    return bool(
        request["headRefName"] == BRANCH
        and not request["isCrossRepository"]
        and request["author"].get("is_bot")
    )


def _files(root: Path, number: str) -> list[str]:
    # `gh pr list` would give only the first hundred.
    route = f"repos/{{owner}}/{{repo}}/pulls/{number}/files"
    return output("gh", "api", "--paginate", route, "--jq", ".[].filename", folder=root).splitlines()


def _has_a_persons_commits(root: Path, number: str) -> bool:
    route = f"repos/{{owner}}/{{repo}}/pulls/{number}/commits"
    # The committer too, because amending a commit keeps its author.
    query = ".[].commit | .author.email, .committer.email"
    emails = output("gh", "api", "--paginate", route, "--jq", query, folder=root).splitlines()
    return any(email != EMAIL for email in emails)


def _body(report: Path) -> str:
    whole = report.read_bytes()
    if len(whole) > MOST_BODY_BYTES:
        notice = b"This report is cut short. The workflow run has all of it.\n\n"
        whole = notice + whole[:MOST_BODY_BYTES].rpartition(b"\n")[0]
    return whole.decode(errors="replace")


def main(root: Path, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.upgrade.pull_request", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("plan").add_argument("release", nargs="?", help="by default, the newest")
    publishing = commands.add_parser("publish")
    publishing.add_argument("release")
    publishing.add_argument("report", type=Path)
    publishing.add_argument("snapshot", type=Path)
    options = parser.parse_args(arguments)
    try:
        release = pin.checked(options.release or newest_release())
        if options.command == "plan":
            print(plan(root, release))
        else:
            publish(root, release, options.report, options.snapshot)
    except UpgradeError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(Path(__file__).parents[2], sys.argv[1:])
