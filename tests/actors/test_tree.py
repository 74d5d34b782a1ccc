import anyio
import pytest

from llama_actors.actors import Actor, ActorSpec, ChildStatus, Supervised, SupervisorSpec, open_supervisor
from llama_actors.errors import ActorCrashed
from tests.actors.probes import until

pytestmark = pytest.mark.anyio


class Worker(Actor[str, None]):
    async def receive(self, message):
        if message == "crash":
            raise ValueError(message)
        await anyio.sleep_forever()


async def test_the_tree_shows_state_restarts_and_mailboxes_at_every_depth():
    async with open_supervisor() as root:
        branch = await root.start(
            SupervisorSpec([Supervised(ActorSpec(Worker), name="inner")]), name="branch"
        )
        outer = await root.start(ActorSpec(Worker))
        with pytest.raises(ActorCrashed):
            await branch.find("inner").ask("crash")
        for _ in range(3):
            await outer.tell("work")
        await until(lambda: branch.children[0].state == "running" and root.children[1].mailbox == 2)
        tree = root.tree()
        assert branch.tree() == tree.children[0]
    assert str(tree).splitlines() == [
        "supervisor: running, restarts 0, mailbox 0",
        "├─ branch: running, restarts 0, mailbox 0",
        "│  └─ inner: running, restarts 1, mailbox 0",
        "└─ Worker: running, restarts 0, mailbox 2",
    ]
    assert root.tree() == ChildStatus("supervisor", "stopped", 0)


def test_thousands_of_children_print_briefly_with_those_in_trouble_shown():
    children = [ChildStatus(f"user-{number}", "running", 0) for number in range(5000)]
    children[4000] = ChildStatus("parent", "running", 0, 0, (ChildStatus("sick", "restarting", 2),))
    children[3000] = ChildStatus("busy", "running", 0, 7)
    tree = ChildStatus("model", "running", 0, 0, tuple(children))
    assert str(tree).splitlines()[10:] == [
        "├─ user-9: running, restarts 0, mailbox 0",
        "├─ busy: running, restarts 0, mailbox 7",
        "├─ parent: running, restarts 0, mailbox 0",
        "│  └─ sick: restarting, restarts 2, mailbox 0",
        "└─ and 4,988 more: 4,988 running, restarts 0, mailbox 0",
    ]
    assert "user" not in repr(tree)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("Zoë", "Zoë"),
        ("a\n└─ b", r"'a\n└─ b'"),
        ("\x1b\u202e", r"'\x1b\u202e'"),
        ("", "''"),
        ("x" * 99, "x" * 60 + "..."),
    ],
)
def test_a_name_prints_as_text_on_one_line(name, shown):
    assert str(ChildStatus(name, "running", 0)) == f"{shown}: running, restarts 0, mailbox 0"
