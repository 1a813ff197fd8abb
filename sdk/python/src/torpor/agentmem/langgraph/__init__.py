"""LangGraph's checkpointer and store, on agentmem. Install with the `langgraph` extra.

graph = builder.compile(checkpointer=AgentmemSaver(), store=AgentmemStore())
"""

from ._saver import AgentmemSaver
from ._store import AgentmemStore

__all__ = ["AgentmemSaver", "AgentmemStore"]
