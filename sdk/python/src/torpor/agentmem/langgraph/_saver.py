"""The checkpointer. Its records are the agentmem checkpoints

langgraph/steps/THREAD/NAMESPACE/CHECKPOINT/
langgraph/writes/THREAD/NAMESPACE/CHECKPOINT/TASK/
"""

from __future__ import annotations

import asyncio
import base64
import itertools
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from .._client import Client
from .._types import Conflict, Memory, NotFound
from ._keys import join, split

_STEPS = "langgraph/steps/"
_WRITES = "langgraph/writes/"
_FORMAT = 1


def _config(thread: str, namespace: str, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": id}}


def _place(config: RunnableConfig) -> tuple[str, str]:
    return config["configurable"]["thread_id"], config["configurable"].get("checkpoint_ns", "")


def _path(config: RunnableConfig) -> str:
    return join(*_place(config), get_checkpoint_id(config))


class AgentmemSaver(BaseCheckpointSaver[int]):
    """Saves each step of a graph whole, so any one of them can be deleted by itself."""

    def __init__(
        self, client: Client | None = None, *, serde: SerializerProtocol | None = None
    ) -> None:
        super().__init__(serde=serde)
        self.client = client or Client()

    def _dump(self, value: Any) -> tuple[str, str]:
        kind, data = self.serde.dumps_typed(value)
        return kind, base64.b64encode(data).decode()

    def _load(self, dumped: Sequence[str]) -> Any:
        return self.serde.loads_typed((dumped[0], base64.b64decode(dumped[1])))

    def _find(self, name: str) -> Memory | None:
        try:
            return self.client.get(name, checkpoint=True)
        except NotFound:
            return None

    def _tuple(self, step: Memory) -> CheckpointTuple:
        path, state = step.key.removeprefix(_STEPS), step.json()
        if state["format"] > _FORMAT:
            raise ValueError(f"{step.key} was saved by a later release of torpor")
        thread, namespace, id = split(path)
        tasks = (task.json() for task in self.client.scan(_WRITES + path, checkpoint=True))
        return CheckpointTuple(
            config=_config(thread, namespace, id),
            checkpoint=self._load(state["checkpoint"]),
            metadata=self._load(state["metadata"]),
            parent_config=_config(thread, namespace, state["parent"]) if state["parent"] else None,
            pending_writes=[
                (task["id"], channel, self._load(value))
                for task in sorted(tasks, key=lambda task: (task["path"], task["id"]))
                for _, channel, value in task["writes"]
            ],
        )

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if get_checkpoint_id(config):
            step = self._find(_STEPS + _path(config))
        else:
            prefix = _STEPS + join(*_place(config))
            step = next(self.client.scan(prefix, checkpoint=True, reverse=True, page=1), None)
        return self._tuple(step) if step else None

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        given = (config or {}).get("configurable", {})
        wanted = [given.get(name) for name in ("thread_id", "checkpoint_ns", "checkpoint_id")]
        prefix = _STEPS + join(*itertools.takewhile(lambda part: part is not None, wanted))
        end = get_checkpoint_id(before) if before else None
        paths = [
            split(step.key.removeprefix(_STEPS))
            for step in self.client.scan(prefix, checkpoint=True, brief=True)
        ]

        def matches() -> Iterator[CheckpointTuple]:
            for path in sorted(paths, key=lambda path: path[2], reverse=True):
                if any(w is not None and str(w) != p for w, p in zip(wanted, path, strict=True)):
                    continue
                if end and path[2] >= end:
                    continue
                found = self.get_tuple(_config(*path))
                if found and all(found.metadata.get(k) == v for k, v in (filter or {}).items()):
                    yield found

        return itertools.islice(matches(), limit)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        saved = _config(*_place(config), checkpoint["id"])
        state = {
            "format": _FORMAT,
            "parent": get_checkpoint_id(config),
            "checkpoint": self._dump(checkpoint),
            "metadata": self._dump(get_checkpoint_metadata(config, metadata)),
        }
        self.client.checkpoint(_STEPS + _path(saved), state)
        return saved

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        # One record holds all of a task's writes, so a crash keeps all of them or none.
        name = _WRITES + _path(config) + join(task_id)
        while True:
            old = self._find(name)
            merged = {write[0]: write for write in old.json()["writes"]} if old else {}
            for position, (channel, value) in enumerate(writes):
                # An error or an interrupt replaces the last one. Other writes count once.
                index = WRITES_IDX_MAP.get(channel, position)
                if index < 0 or index not in merged:
                    merged[index] = [index, channel, self._dump(value)]
            task = {"id": task_id, "path": task_path, "writes": [merged[i] for i in sorted(merged)]}
            try:
                self.client.checkpoint(name, task, if_version=old.version if old else 0)
            except Conflict:
                continue
            return

    def _delete(self, path: str) -> None:
        # Steps first: writes without their step are never read, unlike the reverse.
        for root in _STEPS, _WRITES:
            self.client.delete(root + path, prefix=True, checkpoint=True)

    def delete_thread(self, thread_id: str) -> None:
        self._delete(join(thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        for step in self.client.scan(_STEPS, checkpoint=True) if run_ids else ():
            if self._load(step.json()["metadata"]).get("run_id") in run_ids:
                self._delete(step.key.removeprefix(_STEPS))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        for root in _WRITES, _STEPS:
            source, target = root + join(source_thread_id), root + join(target_thread_id)
            for record in self.client.scan(source, checkpoint=True):
                self.client.checkpoint(target + record.key.removeprefix(source), record.json())

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy not in ("keep_latest", "delete"):
            raise ValueError(f"unknown strategy {strategy!r}: use keep_latest or delete")
        for thread in thread_ids:
            if strategy == "delete":
                self.delete_thread(thread)
                continue
            # The id to keep next in each namespace. A delta channel is rebuilt from a
            # step's ancestors, so those stay as far back as its last snapshot.
            needed: dict[str, str | None] = {}
            for step in self.list({"configurable": {"thread_id": thread}}):
                namespace, id = _place(step.config)[1], step.checkpoint["id"]
                if needed.setdefault(namespace, id) != id:
                    self._delete(_path(step.config))
                elif step.parent_config and step.metadata.get("counters_since_delta_snapshot"):
                    needed[namespace] = get_checkpoint_id(step.parent_config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        steps = await asyncio.to_thread(
            self.list, config, filter=filter, before=before, limit=limit
        )
        while step := await asyncio.to_thread(lambda: next(steps, None)):
            yield step

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await asyncio.to_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await asyncio.to_thread(self.put_writes, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await asyncio.to_thread(self.delete_for_runs, run_ids)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await asyncio.to_thread(self.copy_thread, source_thread_id, target_thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await asyncio.to_thread(self.prune, thread_ids, strategy=strategy)
