"""Drives the official MCP client. Each line in is a request, and each line out its answer."""

import asyncio
import json
import logging
import sys

import httpx2
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client


def say(value):
    print(json.dumps(value), flush=True)


def transport(server):
    if "url" not in server:
        return StdioServerParameters(**server)
    headers = {"Authorization": f"Bearer {server['token']}"}
    http = httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False)
    return streamable_http_client(server["url"], http_client=http)


async def answer(call):
    try:
        return (await call).model_dump(mode="json", by_alias=True, exclude_none=True)
    except MCPError as error:
        return {"failed": str(error)}


async def main(server, mode):
    async with Client(transport(server), mode=mode, read_timeout_seconds=120) as client:
        say(client.protocol_version)
        while line := await asyncio.to_thread(sys.stdin.readline):
            match json.loads(line):
                case ["list"]:
                    say(await answer(client.list_tools()))
                case ["call", name, arguments]:
                    say(await answer(client.call_tool(name, arguments)))
                case ["start", name, arguments]:
                    started = asyncio.create_task(client.call_tool(name, arguments))
                    say(None)
                case ["cancel"]:
                    started.cancel()
                    await asyncio.wait([started])
                    say(started.cancelled())


logging.basicConfig(level=logging.ERROR)
asyncio.run(main(json.loads(sys.argv[1]), sys.argv[2]))
