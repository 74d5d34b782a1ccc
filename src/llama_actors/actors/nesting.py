"""A supervisor as the child of another."""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import anyio

from llama_actors.actors.child import Child, Incarnation, Spec
from llama_actors.actors.keeper import Keeper
from llama_actors.actors.policy import Restart, Strategy, check_budget, check_restart, check_strategy
from llama_actors.actors.status import ChildStatus
from llama_actors.actors.supervisor import Supervisor
from llama_actors.errors import ActorStopped


@dataclass(frozen=True)
class Supervised:
    """A child of a `SupervisorSpec`, with the options that `Supervisor.start` takes."""

    spec: Spec[Any]
    _: KW_ONLY
    restart: Restart = "permanent"
    name: str | None = None

    def __post_init__(self) -> None:
        check_restart(self.restart)


@dataclass(frozen=True)
class SupervisorSpec:
    """A nested supervisor. Its handle is a `Supervisor`, whose `find` gives the children's handles.

    When it gives up, it crashes. If its parent restarts it, the children run again in order, those
    added since included, and their handles go on working.
    """

    children: Sequence[Spec[Any] | Supervised] = ()
    strategy: Strategy = "one_for_one"
    _: KW_ONLY
    max_restarts: int = 3
    period: float = 60

    def __post_init__(self) -> None:
        check_strategy(self.strategy)
        check_budget(self.max_restarts, self.period)

    def build(self) -> Child[Supervisor]:
        return _NestedSupervisor(self)


class _NestedSupervisor(Child[Supervisor]):
    """The children belong to the lifespan; a run only decides whether they are running."""

    name = "supervisor"

    def __init__(self, spec: SupervisorSpec) -> None:
        self._keeper = Keeper(spec.strategy, spec.max_restarts, spec.period)
        self._unstarted = deque(
            child if isinstance(child, Supervised) else Supervised(child) for child in spec.children
        )
        self.handle = Supervisor(self._keeper)

    def lifespan(self) -> AbstractAsyncContextManager[None]:
        return self._keeper.running()

    async def run(self, incarnation: Incarnation) -> None:
        self._keeper.status = incarnation.status
        try:
            with anyio.CancelScope() as until_given_up:
                self._keeper.escalate = until_given_up.cancel
                await self._keeper.resume()
                while self._unstarted:
                    child = self._unstarted[0]
                    await self.handle.start(child.spec, restart=child.restart, name=child.name)
                    self._unstarted.popleft()
                incarnation.started()
                await anyio.sleep_forever()
        finally:
            # Once closed, leave the children to the lifespan, which stops each whole in its turn.
            if self._keeper.reason is None:
                with anyio.CancelScope(shield=True):
                    await self._keeper.suspend()
        if self._keeper.failure is not None:
            raise self._keeper.failure

    def describe(self, status: ChildStatus) -> ChildStatus:
        return replace(status, children=self.handle.children)

    def closed(self, reason: ActorStopped) -> None:
        self._keeper.close(reason.__cause__)
