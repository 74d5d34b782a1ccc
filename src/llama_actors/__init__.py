"""An asyncio and trio actor runtime for concurrent llama.cpp generation.

What this module, `actors`, `blocking`, `mcp`, `metrics`, `server` and `testing` export is the public API. The
rest may change.
"""

from llama_actors.actors import (
    Actor,
    ActorRef,
    ActorSpec,
    ChildStatus,
    Supervised,
    Supervisor,
    SupervisorSpec,
    open_supervisor,
)
from llama_actors.chat.tools import Tool
from llama_actors.embeddings.actor import EmbedderSpec, open_embedder
from llama_actors.embeddings.embedder import (
    Embedder,
    EmbedderInfo,
    EmbedderStats,
    Embeddings,
    EmbeddingStream,
    Ranked,
)
from llama_actors.embeddings.options import EmbedderOptions, EmbedOptions
from llama_actors.engine.protocol import CacheAbilities
from llama_actors.errors import (
    ActorCrashed,
    ActorStopped,
    ContextOverflow,
    InvalidConstraint,
    InvalidOutput,
    LlamaError,
    LoadError,
    Overloaded,
    SessionConflict,
    StoreError,
    TextOverflow,
    ToolError,
    TooManyRestarts,
)
from llama_actors.generation.options import RequestOptions
from llama_actors.generation.request import Stream
from llama_actors.generation.timing import Histogram
from llama_actors.hosting.options import Ray
from llama_actors.hosting.replicas import ReplicaStats
from llama_actors.images import Image
from llama_actors.messages import Message, ToolCall
from llama_actors.model.actor import ModelSpec, open_model
from llama_actors.model.manager import ModelManager, open_models
from llama_actors.model.map import MapResult, MapStream
from llama_actors.model.model import Model, ModelInfo, Stats
from llama_actors.model.options import MTP, Draft, ModelOptions, PromptLookup
from llama_actors.progress import Progress
from llama_actors.replies import Done, Event, Logprob, Reasoning, Reply, Text, Timings, Usage
from llama_actors.sessions.session import Session
from llama_actors.sessions.started import Turn
from llama_actors.sessions.store import SessionInfo
from llama_actors.sessions.transcript import TurnInfo

__all__ = [
    "MTP",
    "Actor",
    "ActorCrashed",
    "ActorRef",
    "ActorSpec",
    "ActorStopped",
    "CacheAbilities",
    "ChildStatus",
    "ContextOverflow",
    "Done",
    "Draft",
    "EmbedOptions",
    "Embedder",
    "EmbedderInfo",
    "EmbedderOptions",
    "EmbedderSpec",
    "EmbedderStats",
    "EmbeddingStream",
    "Embeddings",
    "Event",
    "Histogram",
    "Image",
    "InvalidConstraint",
    "InvalidOutput",
    "LlamaError",
    "LoadError",
    "Logprob",
    "MapResult",
    "MapStream",
    "Message",
    "Model",
    "ModelInfo",
    "ModelManager",
    "ModelOptions",
    "ModelSpec",
    "Overloaded",
    "Progress",
    "PromptLookup",
    "Ranked",
    "Ray",
    "Reasoning",
    "ReplicaStats",
    "Reply",
    "RequestOptions",
    "Session",
    "SessionConflict",
    "SessionInfo",
    "Stats",
    "StoreError",
    "Stream",
    "Supervised",
    "Supervisor",
    "SupervisorSpec",
    "Text",
    "TextOverflow",
    "Timings",
    "TooManyRestarts",
    "Tool",
    "ToolCall",
    "ToolError",
    "Turn",
    "TurnInfo",
    "Usage",
    "open_embedder",
    "open_model",
    "open_models",
    "open_supervisor",
]
