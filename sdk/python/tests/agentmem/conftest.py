import os
import subprocess
from pathlib import Path

import pytest

from torpor.agentmem import Client


@pytest.fixture(scope="session")
def program():
    build = Path(__file__).parents[4] / "build"
    return str(Path(os.environ.get("TORPOR_PREFIX", build), "bin", "agentmem"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / ("too long for a socket address " * 4)


@pytest.fixture
def memory(program, folder):
    """The owner's client of a real server."""
    command = [program, "serve", "--dir", folder]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert "serving on" in server.stderr.readline()
            yield Client(folder / "agentmem.sock")
            subprocess.run([program, "verify", "--dir", folder], check=True)
        finally:
            server.terminate()
