"""The store. An item is the fact `store/NAMESPACE.../KEY/`, whose text is its value as JSON."""

from __future__ import annotations

import asyncio
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
)

from .._client import Client
from .._types import Memory, NotFound
from ._keys import join, split

_ROOT = "store/"
_MAX_RESULTS = 1000

_OPERATORS: Mapping[str, Callable[[Any, Any], Any]] = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}


def _passes(value: Any, condition: Any) -> bool:
    if not isinstance(condition, Mapping):
        return bool(value == condition)
    for name, operand in condition.items():
        if not name.startswith("$"):
            passed = isinstance(value, Mapping) and _passes(value.get(name), operand)
        elif name not in _OPERATORS:
            raise ValueError(f"unknown operator {name!r}: use one of {', '.join(_OPERATORS)}")
        else:
            try:
                passed = _OPERATORS[name](value, operand)
            except TypeError:  # Values of different types have no order.
                passed = False
        if not passed:
            return False
    return True


def _matches(namespace: tuple[str, ...], condition: MatchCondition) -> bool:
    step = 1 if condition.match_type == "prefix" else -1
    pairs = zip(condition.path[::step], namespace[::step], strict=False)
    return len(namespace) >= len(condition.path) and all(p in ("*", n) for p, n in pairs)


def _item(fact: Memory) -> SearchItem:
    *namespace, key = split(fact.key.removeprefix(_ROOT))
    updated = fact.provenance.time
    score = fact.score or None
    return SearchItem(tuple(namespace), key, fact.json(), fact.time or updated, updated, score)


class AgentmemStore(BaseStore):
    """Keeps items as facts, so they have history and provenance and `recall` finds them.

    A search covers the whole value, whatever `index` a put names.
    """

    def __init__(self, client: Client | None = None) -> None:
        self.client = client or Client()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        results: list[Result] = []
        for op in ops:
            if isinstance(op, GetOp):
                results.append(self._get(op))
            elif isinstance(op, SearchOp):
                results.append(self._search(op))
            elif isinstance(op, ListNamespacesOp):
                results.append(self._namespaces(op))
            else:
                self._put(op)
                results.append(None)
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await asyncio.to_thread(self.batch, list(ops))

    def _get(self, op: GetOp | PutOp) -> Item | None:
        try:
            return _item(self.client.get(_ROOT + join(*op.namespace, op.key)))
        except NotFound:
            return None

    def _put(self, op: PutOp) -> None:
        key = _ROOT + join(*op.namespace, op.key)
        if op.value is None:
            self.client.delete(key)
            return
        old = self._get(op)
        text = json.dumps(dict(op.value), ensure_ascii=False)
        self.client.remember(text, key=key, time=old.created_at if old else None)

    def _search(self, op: SearchOp) -> list[SearchItem]:
        prefix, end = _ROOT + join(*op.namespace_prefix), op.offset + op.limit
        facts: Iterable[Memory]
        if op.query:
            # One more than is needed, for the item whose own key ends the prefix.
            k = _MAX_RESULTS if op.filter else min(end + 1, _MAX_RESULTS)
            facts = self.client.recall(op.query, k, prefix=prefix)
        else:
            facts = self.client.scan(prefix)
        items = (_item(fact) for fact in facts if fact.key != prefix)
        passing = (item for item in items if _passes(item.value, op.filter or {}))
        return list(itertools.islice(passing, op.offset, end))

    def _namespaces(self, op: ListNamespacesOp) -> list[tuple[str, ...]]:
        namespaces = {split(fact.key)[1:-1] for fact in self.client.scan(_ROOT, brief=True)}
        matching = {
            namespace[: op.max_depth]
            for namespace in namespaces
            if all(_matches(namespace, c) for c in op.match_conditions or ())
        }
        return sorted(matching)[op.offset : op.offset + op.limit]
