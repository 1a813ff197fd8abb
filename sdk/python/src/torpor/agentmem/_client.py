"""The client, over HTTP on a Unix socket."""

from __future__ import annotations

import contextlib
import http.client
import json
import logging
import os
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, Literal

from .._unix import UnixConnection
from ._types import ERRORS, AgentmemError, Context, Kind, Memory, Unavailable, Written, parse

_log = logging.getLogger("torpor.agentmem")


def _default_socket() -> str:
    if path := os.environ.get("AGENTMEM_SOCKET"):
        return path
    folder = os.environ.get("AGENTMEM_DIR")
    if folder and not (folder == "/var/lib/agentmem" and os.path.isdir("/run/torpor")):
        return os.path.join(folder, "agentmem.sock")
    return "/run/agentmem.sock"


class Client:
    """Acts on a store as one session. It holds no connection, and threads may share it.

    `path` is the server's socket and `token` the session's. They default to what the
    `agentmem` command would use. Notes, such as that a search went by words alone, are logged.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        token: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self._path = os.fspath(path) if path else _default_socket()
        self.token = token or os.environ.get("AGENTMEM_SESSION")
        self._timeout = timeout

    def _call(self, operation: str, **request: Any) -> Any:
        body = json.dumps({k: v for k, v in request.items() if v is not None}, ensure_ascii=False)
        headers = {"Authorization": f"Bearer {self.token.strip()}"} if self.token else {}
        try:
            with contextlib.closing(UnixConnection(self._path, self._timeout)) as connection:
                connection.connect()
                # A server that refuses a request unread has still sent its reason.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    connection.request("POST", f"/v1/{operation}", body.encode(), headers)
                response = connection.getresponse()
                reply = json.load(response)
        except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
            message = f"no answer from agentmem serve at {self._path}: {error}"
            raise Unavailable(message, "unavailable") from error
        if response.status != http.HTTPStatus.OK:
            raise ERRORS.get(reply["code"], AgentmemError)(reply["error"], reply["code"])
        for note in reply.get("notes", ()):
            _log.info("%s", note)
        return reply

    def _pages(self, operation: str, **request: Any) -> Iterator[Memory]:
        while True:
            page = self._call(operation, **request)
            yield from (parse(Memory, m) for m in page["memories"])
            if not page.get("next"):
                return
            request["after"] = page["next"]

    def _count(self, operation: str, **request: Any) -> int:
        return int(self._call(operation, **request)["count"])

    def session(
        self,
        kind: Literal["foreground", "background"],
        *,
        principal: str | None = None,
        uid: int | None = None,
    ) -> Client:
        """Open a session, and return a client that acts under its token.

        `uid` names another user in whose hands a foreground token is foreground.
        """
        opened = self._call("session", kind=kind, principal=principal, uid=uid)
        return Client(self._path, token=opened["token"], timeout=self._timeout)

    def taint(self, source: str) -> None:
        """Declare that the session has read untrusted content, such as a web page."""
        self._call("taint", source=source)

    def remember(
        self,
        text: str,
        *,
        kind: Kind | None = None,
        key: str | None = None,
        source: str | None = None,
        speaker: str | None = None,
        thread: str | None = None,
        time: datetime | None = None,
        importance: float | None = None,
        pinned: bool = False,
        derived_from: Sequence[str] = (),
        if_version: int | None = None,
        space: str | None = None,
    ) -> Written:
        """Store a memory. With `if_version`, raise `Conflict` unless the key is at that version."""
        reply = self._call(
            "write",
            text=text,
            kind=kind,
            key=key,
            source=source,
            speaker=speaker,
            thread=thread,
            time=time and time.astimezone(time.tzinfo).isoformat(),
            importance=importance,
            pinned=pinned,
            derived_from=list(derived_from),
            if_version=if_version,
            space=space,
        )
        return parse(Written, reply)

    def recall(
        self,
        query: str,
        k: int = 10,
        *,
        kind: Kind | None = None,
        prefix: str | None = None,
        untrusted: bool = False,
        space: str | None = None,
    ) -> list[Memory]:
        """Search by words and by meaning, best first. Untrusted results taint the session."""
        found = self._pages(
            "recall", query=query, k=k, kind=kind, prefix=prefix, untrusted=untrusted, space=space
        )
        return list(found)

    def get(
        self,
        key: str,
        *,
        checkpoint: bool = False,
        version: int | None = None,
        untrusted: bool = False,
        space: str | None = None,
    ) -> Memory:
        """Return a fact or a checkpoint, or raise `NotFound`."""
        reply = self._call(
            "get", key=key, checkpoint=checkpoint, version=version, untrusted=untrusted, space=space
        )
        return parse(Memory, reply)

    def history(self, key: str, *, checkpoint: bool = False) -> Iterator[Memory]:
        """Yield the versions of a fact or a checkpoint, oldest first."""
        return self._pages("history", key=key, checkpoint=checkpoint)

    def scan(
        self,
        prefix: str = "",
        *,
        checkpoint: bool = False,
        reverse: bool = False,
        brief: bool = False,
        page: int | None = None,
    ) -> Iterator[Memory]:
        """Yield current facts or checkpoints in key order, without their text if `brief`."""
        return self._pages(
            "list", prefix=prefix, checkpoint=checkpoint, reverse=reverse, brief=brief, limit=page
        )

    def context(self, tokens: int = 2000) -> Context:
        """Return the most valuable trusted memories that fit a budget."""
        return parse(Context, self._call("context", tokens=tokens))

    def checkpoint(
        self,
        name: str,
        state: Any,
        *,
        snapshot: bool = False,
        if_version: int | None = None,
        space: str | None = None,
    ) -> Written:
        """Save `state` as JSON. With `snapshot`, the host also snapshots the sandbox."""
        reply = self._call(
            "write",
            kind="checkpoint",
            key=name,
            text=json.dumps(state, allow_nan=False),
            snapshot=snapshot,
            if_version=if_version,
            space=space,
        )
        return parse(Written, reply)

    def why(self, id: str) -> list[Memory]:
        """Return a record, then those that it was derived from."""
        return list(self._pages("why", id=id))

    def forget(self, id: str) -> int:
        """Erase a record, and return how many that took."""
        return self._count("forget", id=id)

    def delete(self, key: str, *, prefix: bool = False, checkpoint: bool = False) -> int:
        """Erase every version of a key, or of all keys that start with it."""
        return self._count("delete", key=key, prefix=prefix, checkpoint=checkpoint)

    def quarantine(self) -> Iterator[Memory]:
        """Yield the records that await review."""
        return self._pages("quarantine")

    def promote(self, id: str) -> None:
        """Release a record from quarantine. Only the owner may."""
        self._call("promote", id=id)

    def revoke(self, source: str) -> int:
        """Erase a source and all that came from it, for good. Only the owner may."""
        return self._count("revoke", source=source)
