"""A client for agentmem, the memory and checkpoint sidecar.

In a sandbox it needs no set-up::

    memory = Client()
    memory.remember("The build needs Go 1.26", key="build/go")
    for found in memory.recall("which compiler?"):
        print(found.text, found.provenance.source)

The LangGraph checkpointer and store are in `torpor.agentmem.langgraph`.
"""

from ._client import Client
from ._types import (
    AgentmemError,
    Conflict,
    Context,
    Denied,
    Invalid,
    Memory,
    NotFound,
    Provenance,
    Revoked,
    Unavailable,
    Written,
)

__all__ = [
    "AgentmemError",
    "Client",
    "Conflict",
    "Context",
    "Denied",
    "Invalid",
    "Memory",
    "NotFound",
    "Provenance",
    "Revoked",
    "Unavailable",
    "Written",
]
