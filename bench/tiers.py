#!/usr/bin/env python3
"""Each tier's start beside its bare monitor, its memory, and its cost on files and traffic."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rig import NAME, ROOT, Rig, download, main, output

MICROVM = ["--tier", "microvm", "--accel", "tcg"]
BACKPORTS = ROOT / "target/test-backports/usr/bin"
# Each is its flags, the folder of its monitor, and its state.
TIERS = {
    "native": ([], "/usr/bin", "cold"),
    "gvisor, the system's runsc": (["--tier", "gvisor"], "/usr/bin", "cold"),
    "gvisor, the backported runsc": (["--tier", "gvisor"], str(BACKPORTS), "cold"),
    "microvm, emulated, booted": (MICROVM, "/usr/bin", "cold"),
    "microvm, emulated, warm": (MICROVM, "/usr/bin", "warm"),
}
# As the bridge starts it, less the devices. The memory is that of the default limit.
QEMU = (
    "qemu-system-x86_64 -machine microvm,rtc=on,pit=on,pic=on -m 576 -accel tcg -cpu qemu64 "
    "-nodefaults -no-user-config -display none -no-reboot -serial null "
    "-kernel ../cold/microvm/kernel/vmlinux -initrd ../initrd -append"
)
BOOT = (
    "console=ttyS0 quiet panic=-1 pci=off cryptomgr.notests swiotlb=noforce reboot=t "
    "i8042.noaux i8042.nomux i8042.dumbkbd tsc_early_khz=2500000 tsc=reliable no_timer_check "
    "mitigations=off norandmaps init_on_alloc=0 randomize_kstack_offset=off "
    "rdinit=/busybox -- reboot -f"
)
SKIPPED = (
    "initcall_blacklist=cubictcp_register,bpf_tcp_ca_kfunc_init,bpf_prog_test_run_init,kfunc_init,"
    "bpf_key_sig_kfuncs_init,bpf_rstat_kfunc_init,trace_eval_init,tracer_init_tracefs,"
    "init_blk_tracer,init_kprobe_trace,crypto_kdf108_init"
)
FILES = """set -e; start=$(date +%s.%N); mkdir out; tar -xf ../files.tar -C out
    tar -cf - out | wc -c >/dev/null; rm -r out; echo $start $(date +%s.%N)"""


def on(rig: Rig, tier: str, *flags: str) -> list[str]:
    own, folder, state = TIERS[tier]
    if own == MICROVM and not (rig.folder / state / "microvm").exists():
        setup = ["setup", "microvm", "--kernel", f"{ROOT}/target/test-kernel", "--accel", "tcg"]
        warm = ["--warm", "--cpus", "none"] if state == "warm" else []
        home = f"BULKHEAD_HOME={rig.folder / state}"
        subprocess.run(["env", home, rig.binary, *setup, *warm], check=True, capture_output=True)
    variables = [f"PATH={folder}:/usr/bin:/bin", f"BULKHEAD_HOME={rig.folder / state}"]
    return ["env", *variables, *rig.sandbox(80, "http", *own, *flags)]


def timed(argv: list[str]) -> Callable[[], float]:
    def measure() -> float:
        began = time.perf_counter()
        output(*argv)
        return (time.perf_counter() - began) * 1000

    return measure


def gvisor(rig: Rig) -> None:
    process = {"args": ["/bin/true"], "cwd": "/", "user": {"uid": 0, "gid": 0}}
    container = {"ociVersion": "1.0.2", "root": {"path": "/", "readonly": True}}
    Path("config.json").write_text(json.dumps(container | {"process": process}))
    for tier in [name for name in TIERS if name.startswith("gvisor")]:
        runsc = f"{TIERS[tier][1]}/runsc --root={rig.folder}/runsc --ignore-cgroups --overlay2=none"
        ours = "--rootless --network=host --file-access=shared --host-uds=open"
        if b"directfs" in Path(runsc.split()[0]).read_bytes():
            ours += " --directfs=false"
        contenders = {
            name: timed(f"{runsc} {flags} run bare".split())
            for name, flags in [("bare runsc", "--network=none"), ("the same, our flags", ours)]
        }
        rig.compare("true, ms", contenders | {tier: timed([*on(rig, tier), "true"])})


def microvm(rig: Rig) -> None:
    shutil.copy("/bin/busybox", "busybox")
    subprocess.run("echo busybox | cpio --quiet -o -H newc >../initrd", shell=True, check=True)
    ours = {name: timed([*on(rig, name), "true"]) for name in TIERS if name.startswith("microvm")}
    bare = {"bare QEMU, to an init": BOOT, "the same, skipping as we do": f"{SKIPPED} {BOOT}"}
    contenders = {name: timed([*QEMU.split(), words]) for name, words in bare.items()}
    rig.compare("true, ms", contenders | ours)


def beneath(pid: int) -> list[int]:
    lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    return [pid, *(it for child in " ".join(lists).split() for it in beneath(int(child)))]


def memory(rig: Rig) -> None:
    def idle(argv: list[str]) -> float:
        pipe = subprocess.PIPE
        with subprocess.Popen([*argv, "sh", "-c", "echo; read x"], stdin=pipe, stdout=pipe) as run:
            assert run.stdout
            run.stdout.readline()
            # A guest's memory is a file, which no process need have mapped in full.
            files, kib = {}, 0
            for pid in beneath(run.pid):
                for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
                    if line.startswith(("Pss_Anon:", "Pss_File:")):
                        kib += int(line.split()[1])
                for fd in Path(f"/proc/{pid}/fd").iterdir():
                    if os.readlink(fd).startswith("/memfd:"):
                        files[fd.stat().st_ino] = fd.stat().st_blocks // 2
            return (kib + sum(files.values())) / 1024

    rig.compare("an idle shell, MiB", {name: partial(idle, on(rig, name)) for name in TIERS})


def files(rig: Rig) -> None:
    for number in range(500):
        path = rig.folder / f"tree/{number % 20}/{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(8192))
    archive = rig.folder / "files.tar"
    output("tar", "-cf", str(archive), "-C", str(rig.folder), "tree")

    def seconds(before: list[str]) -> float:
        start, end = output(*before, "sh", "-c", FILES).split()
        return float(end) - float(start)

    tiers: dict[str, list[str]] = {"host": []}
    tiers |= {name: on(rig, name, "--mount", str(archive)) for name in TIERS}
    contenders = {name: partial(seconds, argv) for name, argv in tiers.items()}
    rig.compare("unpack, pack and remove 500 files, s", dict(contenders))


def network(rig: Rig) -> None:
    direct = f"http://127.0.0.1:{rig.ports['http']}/medium"
    contenders: dict[str, Callable[[], float]] = {
        "host": partial(download, [], direct, size=128 << 20)
    }
    for name in TIERS:
        contenders[name] = partial(download, on(rig, name), f"http://{NAME}/medium", size=128 << 20)
    rig.compare("a download of 128 MiB, GB/s", contenders)


if __name__ == "__main__":
    main(__doc__, gvisor, microvm, memory, files, network)
