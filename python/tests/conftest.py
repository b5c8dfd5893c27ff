"""Each run has a server of its own. `cargo test --test server python` runs these with no network."""

import base64
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

# Before any framework is imported.
os.environ.update(
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_TRACKING="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TRACING_ENABLED="false",
    OTEL_SDK_DISABLED="true",
    ANONYMIZED_TELEMETRY="false",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="true",
    AUTOGEN_DISABLE_RUNTIME_TRACING="true",
)
sys.path.append(str(Path(__file__).parents[1] / "examples"))

CEILING = ["--cpus=none", "--memory=1G", "--pids=1024", "--allow=granted.test"]


def bulkhead(*words):
    return subprocess.run(
        ["bulkhead", *words], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


@contextlib.contextmanager
def serving(*flags):
    command = ["bulkhead", "serve", "--listen", "127.0.0.1:0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


@pytest.fixture(scope="session", autouse=True)
def server():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        os.environ["BULKHEAD_HOME"] = f"{folder}/state"
        os.environ["BULKHEAD_TOKEN"] = bulkhead("token", "create", "tests").strip()
        try:
            with serving(*CEILING) as url:
                os.environ["BULKHEAD_URL"] = os.environ["OPENAI_BASE_URL"] = url
                yield url
        finally:
            for name in bulkhead("ls", "-q").split():
                bulkhead("rm", "--force", name)


@pytest.fixture
def sandbox():
    from bulkhead_sandbox import Sandbox

    with Sandbox() as it:
        yield it


@pytest.fixture
def no_server(monkeypatch):
    monkeypatch.delenv("BULKHEAD_URL")
    monkeypatch.delenv("BULKHEAD_TOKEN")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        monkeypatch.setenv("BULKHEAD_HOME", f"{folder}/state")
        yield Path(folder, "state")


# A red pixel.
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)
