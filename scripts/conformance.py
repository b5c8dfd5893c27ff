#!/usr/bin/env python3
"""Runs the behaviour tests on each tier, and checks the results against docs/tiers.md.

A test must pass unless that page lists it as a difference of the tier, and then it must fail.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each suite, and how the names of its tests that follow the chosen tier start.
SUITES = {"run": "", "network": "", "kept": "", "code": "conformance::"}
HERE = ["process", "gvisor", "gvisor-2024", "microvm", "microvm-warm"]
WITH_KVM = ["microvm-kvm", "firecracker"]
# The release that --runsc names.
CURRENT = "gvisor-current"
# The page's rows for one tier also hold for these.
ALIKE = {"microvm-warm": "microvm", "microvm-kvm": "microvm", "firecracker": "microvm"}
# These start no sandbox on the chosen tier, or compare the native one with the host.
NOT_OF_A_TIER = """
    doctor:: library:: second_kernel:: tools::cpython stored:: without_user_namespaces
    the_value_is_nowhere_inside process_tier:: chromium_and_firefox_show a_browser_sandbox_is
    no_login_passes the_commands_show_no_value a_full_disk_gives
"""
QUICK = """
    the_filter_refuses hidden_files_keep input_that_the_command_does_not_read memory_is_384
    an_ssh_agent_answers a_timeout_kills_all what_a_command_sent what_a_command_leaves_running
    a_folder_from_before_the_start
"""
# The tests in tests/tiers mostly use the other two.
QUICK_TIERS = ["gvisor-2024", "microvm-warm"]
PATIENCE = 1800


@dataclass(frozen=True)
class Case:
    tier: str
    binary: str
    test: str


def binaries() -> list[str]:
    # With fewer targets than scripts/test has, Cargo would build the crates a second time.
    command = "cargo test --locked --workspace --no-run --message-format json-render-diagnostics"
    built = subprocess.run(command.split(), cwd=ROOT, stdout=subprocess.PIPE, check=True)
    messages = [json.loads(line) for line in built.stdout.splitlines()]
    return [
        message["executable"]
        for message in messages
        if message.get("executable")
        and message["target"]["name"] in SUITES
        and "crates/bulkhead/tests/" in message["target"]["src_path"]
    ]


def tests_of(binary: str) -> list[str]:
    listed = subprocess.run([binary, "--list"], capture_output=True, text=True, check=True)
    start = SUITES[Path(binary).name.partition("-")[0]]
    return re.findall(rf"^({start}\S+): test$", listed.stdout, re.MULTILINE)


def differences(known: list[str]) -> set[tuple[str, str]]:
    """Each tier and test in the page's table. A test is named by the start of its last part."""
    pages = [(ROOT / "docs" / name).read_text() for name in ["tiers.md", "process-tier.md"]]
    table = "".join(page.partition("\n## What differs")[2].partition("\n## ")[0] for page in pages)
    found: set[tuple[str, str]] = set()
    for row in re.findall(r"^\|.*\|(.*`.*)\|(.*`.*)\|$", table, re.MULTILINE):
        tiers, names = (re.findall(r"`([^`]+)`", cell) for cell in row)
        for name in names:
            tests = [test for test in known if test.rpartition("::")[2].startswith(name)]
            if len(tests) != 1:
                sys.exit(f"the docs name `{name}`, which starts {len(tests)} tests' names")
            found.update((tier, tests[0]) for tier in tiers)
    return found


def run(case: Case) -> tuple[bool, str, float]:
    start = time.monotonic()
    process = subprocess.Popen(
        [case.binary, "--exact", case.test],
        cwd=ROOT / "crates/bulkhead",
        env=os.environ | {"BULKHEAD_TEST_TIER": case.tier, "RUST_BACKTRACE": "0"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    )
    try:
        output = process.communicate(timeout=PATIENCE)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        output = f"no result within {PATIENCE} s"
    return process.returncode == 0, output, time.monotonic() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiers", nargs="*", help=f"default: {HERE}; with KVM also: {WITH_KVM}")
    parser.add_argument("--quick", action="store_true", help="only a few tests of each kind")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="tests with one of these words")
    parser.add_argument("--binary", type=Path, help="such as a release build, which is quicker")
    parser.add_argument("--runsc", type=Path, help=f"a release of gVisor's own, for {CURRENT}")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument(
        "--resume", type=Path, metavar="FILE", help="skip what it lists, and add what goes right"
    )
    parser.add_argument("--one-caller", action="store_true", help="not also as another user")
    arguments = parser.parse_args()
    if unknown := set(arguments.tiers) - {*HERE, *WITH_KVM, CURRENT}:
        parser.error(f"no such tier: {', '.join(sorted(unknown))}")
    if (CURRENT in arguments.tiers) != bool(arguments.runsc):
        parser.error(f"{CURRENT} and --runsc go together")
    if arguments.runsc:
        os.environ["BULKHEAD_TEST_RUNSC"] = str(arguments.runsc.resolve(strict=True))
    os.environ["PATH"] += f":{ROOT}/target/test-conda/bin"
    if arguments.binary:
        os.environ["BULKHEAD_TEST_BINARY"] = str(arguments.binary.resolve(strict=True))
    if arguments.one_caller:
        os.environ["BULKHEAD_TEST_ONE_CALLER"] = "1"

    tests = [(binary, test) for binary in binaries() for test in tests_of(binary)]
    differing = differences([test for _, test in tests])
    wanted = arguments.only or (QUICK.split() if arguments.quick else [""])
    cases = [
        Case(tier, binary, test)
        for tier in arguments.tiers or (QUICK_TIERS if arguments.quick else HERE)
        for binary, test in tests
        if any(word in test for word in wanted)
        and not any(word in test for word in NOT_OF_A_TIER.split())
        # Its state folder is too small for a guest's kernel.
        and not (ALIKE.get(tier, tier) == "microvm" and "a_full_disk_stops" in test)
        # gVisor's own work takes about as much as that command may use, so it goes either way.
        and not (tier.startswith("gvisor") and "a_short_command_does_not_wait" in test)
        # That tier refuses long-lived sandboxes and `code`.
        and not (tier == "process" and re.search(r"/(kept|code)-\w+ | kept::", f"{binary} {test}"))
    ]
    done = arguments.resume or Path(os.devnull)
    earlier = done.read_text().splitlines() if done.exists() else []
    due = [case for case in cases if f"{case.tier} {case.test}" not in earlier]
    wrong = 0
    with ThreadPoolExecutor(arguments.jobs) as pool, done.open("a") as record:
        running = {pool.submit(run, case): case for case in due}
        for ended in as_completed(running):
            case, (passed, output, seconds) = running[ended], ended.result()
            differs = (ALIKE.get(case.tier, case.tier), case.test) in differing
            verdict = {
                (True, False): "ok",
                (False, True): "differs, as documented",
                (True, True): "WRONG: it passes, and docs/tiers.md says that it differs",
                (False, False): f"FAILED\n{output[-4000:]}",
            }[passed, differs]
            wrong += passed == differs
            if passed != differs:
                print(case.tier, case.test, file=record, flush=True)
            print(f"{case.tier} {case.test} ({seconds:.0f} s) ... {verdict}", flush=True)
    print(f"conformance: {len(cases) - wrong} passed, {wrong} failed")
    return int(wrong > 0 or not cases)


if __name__ == "__main__":
    sys.exit(main())
