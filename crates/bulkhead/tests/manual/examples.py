"""Runs a page's examples in order, in one shell. With no page, it lists those that have some.

The shell starts in a git checkout of `project/`, and first reads the page's script in `stage/`, if
it has one. A Python block with no import of its own comes after `stage/python.py`.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import internet
from pages import HERE, ROOT, Page, manual

NO_CGROUP = "bulkhead: default limits are not enforced"
START = """set -eo pipefail
git config --global user.name me; git config --global user.email me@example.com
git init -q -b main; git add -A; git commit -qm first
"""
# An example that installs something, and lacks its mark, must not change this machine.
READ_ONLY = "for it in /usr /etc; do mount --rbind $it $it; mount -o remount,bind,ro $it; done"
LISTENS = "until ss -Hltn 'sport = 8700' | grep -q .; do kill -0 $!; sleep 0.02; done"


def matches(shown, printed):
    pattern = ".*".join(map(re.escape, shown.strip().split("…")))
    return re.fullmatch(pattern, printed.strip(), re.DOTALL)


def has_fields(shown, real):
    if isinstance(shown, dict):
        return isinstance(real, dict) and all(
            key in real and has_fields(value, real[key]) for key, value in shown.items()
        )
    if isinstance(shown, list):
        return isinstance(real, list) and all(any(has_fields(a, b) for b in real) for a in shown)
    return type(shown) is type(real)


def compose(page, folder):
    """The page as one script, and for each step its block, its log and what it should print."""
    stage = HERE / "stage" / f"{page.path.stem}.sh"
    script, steps = [START, stage.read_text() if stage.exists() else ""], []
    for block in page.blocks():
        if block.mark == "file":
            script.append(f"printf %s {shlex.quote(block.code)} >{block.argument}")
        if block.mark == "output":
            steps[-1] = block, steps[-1][1], block.code
        for code, shown in block.steps() if block.runs else []:
            log = folder / f"{len(steps)}.log"
            if block.language == "python":
                before = "" if "import " in code else (HERE / "stage/python.py").read_text()
                log.with_suffix(".py").write_text(before + code)
                code = f"{sys.executable} {log.with_suffix('.py')}\n"
            # A console block shows failures too.
            end = f"&\n{LISTENS}" if block.mark == "serves" else "|| true" if shown else ""
            script.append(f"{{ {code}}} >{log} 2>&1 {end}")
            steps.append((block, log, shown))
    return "\n".join(script), steps


def run(page, folder, variables):
    """Yields complaints."""
    shutil.copytree(HERE / "project", folder / "project", dirs_exist_ok=True)
    script, steps = compose(page, folder)
    own = {"KEY": internet.KEY, "ROOT": str(ROOT), "PYTHONPATH": str(ROOT / "python/src")}
    env = os.environ | variables | own | {"PYTHONDONTWRITEBYTECODE": "1"}
    shell = subprocess.Popen(
        ["bash", "-c", script], cwd=folder / "project", env=env, start_new_session=True
    )
    with suppress(subprocess.TimeoutExpired):
        shell.wait(300)
    with suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGKILL)
    begun = [step for step in steps if step[1].exists()]
    if shell.returncode != 0:
        last = f"{begun[-1][0].place}: {begun[-1][1].read_text()}" if begun else page.path
        yield f"{last}\nended with {shell.returncode}"
        begun = begun[:-1]
    for block, log, shown in begun:
        lines = log.read_text().splitlines()
        printed = "\n".join(line for line in lines if not line.startswith(NO_CGROUP))
        if block.language == "json":
            agrees = has_fields(json.loads(shown), json.loads(printed[printed.find("{") :]))
        else:
            agrees = shown is None or matches(shown, printed)
        if not agrees:
            yield f"{block.place} shows\n{shown}but it printed\n{printed}\n"


if __name__ == "__main__":
    if len(sys.argv) == 1:
        for page in manual():
            if [block for block in page.blocks() if block.runs]:
                print(page.path.relative_to(ROOT))
    else:
        folder = Path.cwd().parent
        variables = internet.start(folder)
        subprocess.run(["sh", "-ec", READ_ONLY], check=True)
        sys.exit("\n".join(run(Page(ROOT / sys.argv[1]), folder, variables)) or 0)
