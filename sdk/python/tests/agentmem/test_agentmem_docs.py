import re
from pathlib import Path
from typing import TypedDict

from langgraph.graph import START, StateGraph


class State(TypedDict):
    step: int


def test_the_examples_in_the_manual_run(memory, folder, monkeypatch):
    monkeypatch.setenv("AGENTMEM_DIR", str(folder))
    monkeypatch.delenv("AGENTMEM_SOCKET", raising=False)
    builder = StateGraph(State).add_node("next", lambda state: {"step": state["step"] + 1})
    names = {"builder": builder.add_edge(START, "next")}

    page = Path(__file__).parents[4] / "docs" / "agentmem-api.md"
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, names)

    assert memory.get("deploy/day").text == "Tuesday"
    config = {"configurable": {"thread_id": "t"}}
    assert names["graph"].invoke({"step": names["step"]}, config) == {"step": 4}
