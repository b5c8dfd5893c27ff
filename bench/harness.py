"""What the benchmarks share: their flags, a scratch project, timing, and the file of figures."""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, TypeVar

ROOT = Path(__file__).resolve().parent.parent
GIB = 1 << 30
OURS = "Bulkhead"
# A start is timed this many times in a row, so that each contender pays for the clean-up that it
# leaves to the kernel. Blocks alternate, so that a slow moment hits all alike.
BLOCK = 25
VERSION = 1

Context = TypeVar("Context")


class Result(TypedDict):
    name: str
    median: float
    p99: float
    samples: int


class Figure(TypedDict):
    measure: str
    unit: str
    peers: list[Result]
    ours: list[Result]
    plot: bool


@dataclass
class Bench:
    binary: str
    folder: Path
    repeat: float
    scale: float
    # Other builds. Their results are printed and not kept.
    others: list[str]
    figures: list[Figure] = field(default_factory=list)

    def rounds(self, usual: int) -> int:
        return max(round(usual * self.repeat), 1)

    def size(self, usual: int) -> int:
        return max(round(usual * self.scale), 1)

    def do(self, *words: str) -> str:
        return output(self.binary, *words)

    def report(
        self,
        measure: str,
        unit: str,
        samples: Mapping[str, Sequence[float]],
        peers: int = 1,
        plot: bool = True,
    ) -> None:
        """Prints and keeps a figure. The first `peers` entries are what ours are set against."""
        results = [summary(name, values) for name, values in samples.items()]
        print(f"\n{f'{measure}, {unit}':64}{'median':>10}{'p99':>10}{'ratio':>8}")
        for it in results:
            ratio = f"{it['median'] / results[0]['median']:8.2f}" if peers else ""
            print(f"  {it['name']:62}{it['median']:10.4g}{it['p99']:10.4g}{ratio}", flush=True)
        ours = [it for it in results[peers:] if it["name"] not in self.others]
        self.figures.append(
            Figure(measure=measure, unit=unit, peers=results[:peers], ours=ours, plot=plot)
        )

    def note(self, measure: str, unit: str, *values: float) -> None:
        """The same for a figure that has no peer."""
        self.report(measure, unit, {OURS: values}, peers=0)

    def turns(
        self,
        contenders: Mapping[str, Callable[[], float]],
        rounds: int,
        block: int = 1,
        pause: float = 0,
    ) -> dict[str, list[float]]:
        """About `rounds` samples of each, taken in turns."""
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        block = min(block, self.rounds(rounds))
        for _ in range(self.rounds(rounds) // block):
            for name, measure in contenders.items():
                time.sleep(pause)
                samples[name] += [measure() for _ in range(block)]
        return samples

    def starts(self, commands: Mapping[str, list[str]], rounds: int) -> dict[str, list[float]]:
        """The same for the milliseconds that short commands take."""
        for argv in commands.values():
            timed(argv)
        each = {name: partial(timed, argv) for name, argv in commands.items()}
        return self.turns(each, rounds, BLOCK, pause=0.1)


def summary(name: str, values: Sequence[float]) -> Result:
    both = statistics.median(values), sorted(values)[len(values) * 99 // 100]
    median, p99 = (float(f"{value:.4g}") for value in both)
    return Result(name=name, median=median, p99=p99, samples=len(values))


def output(*argv: str) -> str:
    return subprocess.check_output(argv, text=True, stdin=subprocess.DEVNULL)


def spawn(argv: list[str], env: Mapping[bytes, bytes]) -> int:
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]
    return os.posix_spawnp(argv[0], argv, env, file_actions=quiet)


def timed(argv: list[str], count: int = 1) -> float:
    """Milliseconds until `count` copies, started at once, have all exited."""
    env = dict(os.environb)
    began = time.perf_counter()
    pids = [spawn(argv, env) for _ in range(count)]
    statuses = [os.waitpid(pid, 0)[1] for pid in pids]
    took = (time.perf_counter() - began) * 1000
    if any(statuses):
        raise SystemExit(f"failed: {' '.join(argv)}")
    return took


def family(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for listed in lists for child in listed.read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


def megabytes(file: str, *keys: str) -> float:
    """The sum of these lines of a file beneath /proc."""
    rows = [line.split() for line in Path("/proc", file).read_text().splitlines()]
    return sum(int(row[1]) for row in rows if row[0].rstrip(":") in keys) * 1024 / 1e6


def pss(pids: Sequence[int]) -> float:
    return sum(megabytes(f"{pid}/smaps_rollup", "Pss") for pid in pids)


def keeper(name: str) -> int:
    record = Path(os.environ["BULKHEAD_HOME"], "store/sandboxes", name, "running.json")
    return int(json.loads(record.read_text())["pid"])


def write_noise(path: Path, mebibytes: int) -> None:
    with path.open("wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(mebibytes))


def evict(binary: str) -> None:
    """As after a boot. A file that was just written is cached in pieces that are mapped whole."""
    with open(binary, "rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def parser(description: str | None) -> argparse.ArgumentParser:
    def path(text: str) -> str:
        return str(Path(text).resolve())

    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--binary", type=path, default=str(ROOT / "target/release/bulkhead"))
    flags.add_argument("--repeat", type=float, default=1, help="multiplies the number of rounds")
    flags.add_argument("--scale", type=float, default=1, help="multiplies the sizes")
    flags.add_argument("--beside", type=path, action="append", default=[], help="another build")
    flags.add_argument("--json", type=path, help="keeps figures; a part that it has is skipped")
    return flags


def stamp(arguments: argparse.Namespace) -> str:
    """What makes a figure current."""
    build = hashlib.sha256(Path(arguments.binary).read_bytes()).hexdigest()[:12]
    return f"{build} --repeat {arguments.repeat:g} --scale {arguments.scale:g}"


def load(file: str | None) -> Any:
    if file is None or not Path(file).exists():
        return {"version": VERSION, "parts": {}}
    kept = json.loads(Path(file).read_text())
    if kept.get("version") != VERSION:
        raise SystemExit(f"{file} is not of version {VERSION}; remove it, or name another file")
    return kept


def save(file: str, kept: Any) -> None:
    Path(f"{file}.new").write_text(json.dumps(kept, indent=1, ensure_ascii=False) + "\n")
    os.replace(f"{file}.new", file)


def main(
    description: str | None,
    setup: Callable[[Bench], AbstractContextManager[Context]],
    *parts: Callable[[Context], None],
) -> None:
    """Runs the parts that are asked for in a new git project, each with what `setup` gives."""
    named, script = {part.__name__: part for part in parts}, Path(sys.argv[0]).stem
    flags = parser(description)
    flags.add_argument("parts", nargs="*", metavar="|".join(named))
    arguments = flags.parse_args()
    if unknown := set(arguments.parts) - set(named):
        flags.error(f"there is no part {unknown.pop()}")
    kept, current = load(arguments.json), stamp(arguments)
    done = {key for key, part in kept["parts"].items() if part["stamp"] == current}
    wanted = [name for name in arguments.parts or named if f"{script}.{name}" not in done]
    if not wanted:
        return
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    for binary in [arguments.binary, *arguments.beside]:
        evict(binary)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        bench = Bench(
            arguments.binary, Path(scratch), arguments.repeat, arguments.scale, arguments.beside
        )
        output("git", "init", "-q", f"{scratch}/project")
        os.chdir(f"{scratch}/project")
        os.environ["BULKHEAD_HOME"] = f"{scratch}/state"
        try:
            with setup(bench) as context:
                for name in wanted:
                    bench.figures.clear()
                    named[name](context)
                    part = {"stamp": current, "figures": list(bench.figures)}
                    kept["parts"][f"{script}.{name}"] = part
                    if arguments.json:
                        save(arguments.json, kept)
        finally:
            os.environ["BULKHEAD_HOME"] = f"{scratch}/state"
            if left := bench.do("ls", "-q").split():
                bench.do("rm", "--force", *left)
