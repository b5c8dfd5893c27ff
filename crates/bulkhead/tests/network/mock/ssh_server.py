"""An ssh server that serves the folder's git repositories to anyone."""

import asyncio
import shlex
from subprocess import PIPE

import asyncssh
import common


class Open(asyncssh.SSHServer):
    def begin_auth(self, username: str) -> bool:
        return False


async def git(client: asyncssh.SSHServerProcess[bytes]) -> None:
    program, path = shlex.split(client.command or "")
    verb = {"git-upload-pack": "upload-pack", "git-receive-pack": "receive-pack"}[program]
    child = await asyncio.create_subprocess_exec(
        "git", verb, common.folder / path.lstrip("/"), stdin=PIPE, stdout=PIPE
    )
    assert child.stdout
    await client.redirect(stdin=child.stdin)
    while piece := await child.stdout.read(1 << 16):
        client.stdout.write(piece)
    client.exit(await child.wait())


def start() -> dict[str, int]:
    async def listen() -> asyncssh.SSHAcceptor:
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        return await asyncssh.create_server(
            Open, "127.0.0.1", 0, server_host_keys=keys, process_factory=git, encoding=None
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    common.background(loop.run_forever)
    return {"ssh": server.get_port()}
