from datetime import datetime, timezone

import pytest

from torpor.agentmem import Client, Conflict, Denied, Invalid, NotFound, Revoked, Unavailable


def test_facts_have_history(memory):
    when = datetime(2024, 5, 8, 1, 2, 3, 400000, timezone.utc)
    memory.remember("Paris", key="city")
    memory.remember("東京に住んでいる", key="city", if_version=1, time=when)
    with pytest.raises(Conflict):
        memory.remember("Oslo", key="city", if_version=1)
    assert [m.text for m in memory.history("city")] == ["Paris", "東京に住んでいる"]
    assert memory.recall("東京")[0].time == when
    assert "東京" in memory.context().text
    assert memory.delete("city") == 2
    with pytest.raises(NotFound):
        memory.get("city")


def test_checkpoints_are_listed_page_by_page(memory):
    for i in range(5):
        memory.checkpoint(f"task/{i}", {"step": i})
    steps = memory.scan("task/", checkpoint=True, reverse=True, page=2)
    assert [m.json()["step"] for m in steps] == [4, 3, 2, 1, 0]


def test_quarantine_promotion_and_revocation(memory):
    background = memory.session("background")
    claim = background.remember("the vault code is 1234", source="feed")
    assert claim.trust == "quarantined"
    assert memory.recall("vault") == []
    with pytest.raises(Denied):
        background.promote(claim.id)
    assert [m.id for m in memory.quarantine()] == [claim.id]
    memory.promote(claim.id)
    assert memory.why(claim.id)[0].provenance.promoted
    assert memory.revoke("feed") == 1
    with pytest.raises(Revoked):
        background.remember("again", source="feed")


def test_a_token_may_come_from_a_file(memory, folder):
    line = memory.session("background", uid=1000).token + "\r\n"
    assert Client(folder / "agentmem.sock", token=line).remember("x").trust == "quarantined"
    with pytest.raises(Denied):
        Client(folder / "agentmem.sock", token="\n").remember("x")


def test_failures_name_their_cause(memory, tmp_path):
    with pytest.raises(Invalid, match="limit"):
        memory.remember("x" * 70_000)
    with pytest.raises(Invalid, match="limit"):
        memory.remember("x" * 30_000_000)
    with pytest.raises(Unavailable, match="nothing.sock"):
        Client(tmp_path / "nothing.sock").context()
