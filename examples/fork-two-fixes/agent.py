"""A coding agent's tool loop that forks its sandbox to try two fixes, and keeps the one that works.

Start ``vmmctl serve``, then run this file. It needs no API key: ``model`` is a fixed script that
stands where a call to a language model would.
"""

from __future__ import annotations

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torpor.sandbox import Sandbox

LIBRARY = "/project/leap.sh"
BUGGY = "leap() { [ $(($1 % 4)) -eq 0 ]; }\n"
TESTS = """\
. ./leap.sh
for year in 2000 2024; do leap $year || { echo "FAIL: $year is a leap year"; exit 1; }; done
for year in 1900 2023; do leap $year && { echo "FAIL: $year is not a leap year"; exit 1; }; done
echo PASS
"""


def model() -> Generator[tuple[str, dict[str, Any]], str, None]:
    """Yield tool calls, and receive their results."""
    yield "run_tests", {}
    source = yield "read_file", {"path": LIBRARY}
    fixes = [
        source.replace("; }", " && [ $(($1 % 100)) -ne 0 ]; }"),
        source.replace("; }", " && [ $(($1 % 100)) -ne 0 ] || [ $(($1 % 400)) -eq 0 ]; }"),
    ]
    yield "try_fixes", {"path": LIBRARY, "fixes": fixes}
    yield "run_tests", {}


def test(sandbox: Sandbox) -> tuple[bool, str]:
    result = sandbox.run("sh test.sh", cwd="/project", check=False)
    return result.exit_code == 0, result.stdout.strip()


class Tools:
    """What the model may do. The sandbox is replaced by whichever fork succeeds."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox

    def run_tests(self) -> str:
        return test(self.sandbox)[1]

    def read_file(self, path: str) -> str:
        return self.sandbox.files.read(path)

    def try_fixes(self, path: str, fixes: list[str]) -> str:
        def attempt(fork: Sandbox, fix: str) -> tuple[bool, str]:
            fork.files.write(path, fix)
            return test(fork)

        forks = self.sandbox.fork_many(len(fixes))
        everyone = [self.sandbox, *forks]
        try:
            with ThreadPoolExecutor() as pool:
                outcomes = list(pool.map(attempt, forks, fixes))
            passed = (fork for fork, (ok, _) in zip(forks, outcomes, strict=True) if ok)
            self.sandbox = next(passed, self.sandbox)
        finally:
            for sandbox in everyone:
                if sandbox is not self.sandbox:
                    sandbox.kill()
        return "; ".join(f"fix {n}: {output}" for n, (_, output) in enumerate(outcomes, 1))


def main() -> None:
    tools = Tools(Sandbox.create(egress="none"))
    try:
        tools.sandbox.files.write(LIBRARY, BUGGY)
        tools.sandbox.files.write("/project/test.sh", TESTS)
        calls = model()
        call = next(calls, None)
        while call:
            name, arguments = call
            result = getattr(tools, name)(**arguments)
            print(f"{name}: {result.strip()}")
            try:
                call = calls.send(result)
            except StopIteration:
                call = None
    finally:
        tools.sandbox.kill()


if __name__ == "__main__":
    main()
