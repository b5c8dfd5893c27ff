"""Each test runs against the sync SDK, or the async one behind a blocking front."""

import asyncio
import inspect
import os
import threading
from importlib.metadata import version

import e2b_code_interpreter
import pytest
import world

IS_ASYNC = os.environ["TEST_FLAVOUR"] == "async"
IS_PINNED = version("e2b") == "2.31.0"
LOOP = asyncio.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()


def blocking(value):
    if isinstance(value, list):
        return [blocking(it) for it in value]
    is_sdk = type(value).__module__.startswith("e2b.sandbox_async")
    is_sdk |= isinstance(value, e2b_code_interpreter.AsyncSandbox)
    return Blocking(value) if is_sdk or inspect.isroutine(value) else value


class Blocking:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return blocking(getattr(self.inner, name))

    def __call__(self, *args, **options):
        async def call():
            result = self.inner(*args, **options)
            return await result if inspect.isawaitable(result) else result

        return blocking(asyncio.run_coroutine_threadsafe(call(), LOOP).result())


def pytest_collection_modifyitems(items):
    """Leaves out the tests of calls that this SDK lacks, and of what only root is sure to have."""
    lacking = {"current" if IS_PINNED else "pinned", "sync" if IS_ASYNC else "async_"}
    lacking |= {"root"} if world.CALLER else set()
    items[:] = [it for it in items if not lacking & {mark.name for mark in it.iter_markers()}]


def pytest_configure(config):
    for mark in ("current", "pinned", "sync", "async_", "once", "root"):
        config.addinivalue_line("markers", mark)


@pytest.fixture(scope="session", autouse=True)
def server():
    world.build()
    os.environ["E2B_DOMAIN"] = world.DOMAIN
    os.environ["E2B_API_KEY"] = world.bulkhead("token create main --tenant main")
    if world.WITH_URLS:
        os.environ["E2B_API_URL"] = os.environ["E2B_SANDBOX_URL"] = world.API
    server = world.Server()
    server.start()
    yield server
    server.kill()


@pytest.fixture
def Sandbox():
    """The SDK's class. What a test has made with the usual key is killed afterwards."""
    sdk = Blocking(e2b_code_interpreter.AsyncSandbox) if IS_ASYNC else e2b_code_interpreter.Sandbox
    yield sdk
    for it in sdk.list().next_items():
        sdk.kill(it.sandbox_id)


@pytest.fixture
def box(Sandbox):
    return Sandbox.create()
