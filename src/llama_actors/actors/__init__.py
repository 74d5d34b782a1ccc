"""Actors and OTP-style supervisors for asyncio and trio. Nothing here knows of llama.cpp."""

from llama_actors.actors.actor import Actor, ActorRef, ActorSpec, Mailbox
from llama_actors.actors.child import Child, ChildStatus, Incarnation, Spec
from llama_actors.actors.policy import Restart, Strategy
from llama_actors.actors.supervisor import Supervised, Supervisor, SupervisorSpec, open_supervisor

__all__ = [
    "Actor",
    "ActorRef",
    "ActorSpec",
    "Child",
    "ChildStatus",
    "Incarnation",
    "Mailbox",
    "Restart",
    "Spec",
    "Strategy",
    "Supervised",
    "Supervisor",
    "SupervisorSpec",
    "open_supervisor",
]
