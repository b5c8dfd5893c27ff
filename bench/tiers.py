#!/usr/bin/env python3
"""Each tier's start beside its bare monitor, its memory, and its cost on files and traffic."""

import json
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

from harness import ROOT, family, main, megabytes, output, timed
from rig import NAME, Rig, nginx

MICROVM = ["--tier", "microvm", "--accel", "tcg"]
BACKPORTS = ROOT / "target/test-backports/usr/bin"
# Each is its flags, the folder of its monitor, and its state.
TIERS = {
    "native": ([], "/usr/bin", "cold"),
    "gVisor of 2022": (["--tier", "gvisor"], "/usr/bin", "cold"),
    "gVisor of 2024": (["--tier", "gvisor"], str(BACKPORTS), "cold"),
    "microVM, booted": (MICROVM, "/usr/bin", "cold"),
    "microVM, warm": (MICROVM, "/usr/bin", "warm"),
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


def gvisor(rig: Rig) -> None:
    process = {"args": ["/bin/true"], "cwd": "/", "user": {"uid": 0, "gid": 0}}
    container = {"ociVersion": "1.0.2", "root": {"path": "/", "readonly": True}}
    Path("config.json").write_text(json.dumps(container | {"process": process}))
    for tier in [name for name in TIERS if name.startswith("gVisor")]:
        runsc = f"{TIERS[tier][1]}/runsc --root={rig.folder}/runsc --ignore-cgroups --overlay2=none"
        ours = "--rootless --network=host --file-access=shared --host-uds=open"
        if b"directfs" in Path(runsc.split()[0]).read_bytes():
            ours += " --directfs=false"
        commands = {
            "bare runsc": f"{runsc} --network=none run bare".split(),
            "runsc with our flags": f"{runsc} {ours} run bare".split(),
            tier: [*on(rig, tier), "true"],
        }
        each = {name: partial(timed, argv) for name, argv in commands.items()}
        rig.report("Start to exit", "ms", rig.turns(each, 15), peers=2)


def microvm(rig: Rig) -> None:
    shutil.copy("/bin/busybox", "busybox")
    subprocess.run("echo busybox | cpio --quiet -o -H newc >../initrd", shell=True, check=True)
    bare = {"bare QEMU": BOOT, "QEMU skipping as we do": f"{SKIPPED} {BOOT}"}
    commands = {name: [*QEMU.split(), words] for name, words in bare.items()}
    commands |= {name: [*on(rig, name), "true"] for name in TIERS if name.startswith("microVM")}
    each = {name: partial(timed, argv) for name, argv in commands.items()}
    rig.report("Start to exit", "ms", rig.turns(each, 5), peers=2)


def memory(rig: Rig) -> None:
    def idle(argv: list[str]) -> float:
        pipe = subprocess.PIPE
        with subprocess.Popen([*argv, "sh", "-c", "echo; read x"], stdin=pipe, stdout=pipe) as run:
            assert run.stdout
            run.stdout.readline()
            # A guest's memory is a file, which no process need have mapped in full.
            files, mapped = {}, 0.0
            for pid in family(run.pid):
                mapped += megabytes(f"{pid}/smaps_rollup", "Pss_Anon", "Pss_File")
                for fd in Path(f"/proc/{pid}/fd").iterdir():
                    if os.readlink(fd).startswith("/memfd:"):
                        files[fd.stat().st_ino] = fd.stat().st_blocks * 512 / 1e6
            return mapped + sum(files.values())

    each = {name: partial(idle, on(rig, name)) for name in TIERS if name != "native"}
    rig.report("Idle memory", "MB", rig.turns(each, 1), peers=0)


def files(rig: Rig) -> None:
    count = rig.size(500)
    for number in range(count):
        path = rig.folder / f"tree/{number % 20}/{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(8192))
    archive = rig.folder / "files.tar"
    output("tar", "-cf", str(archive), "-C", str(rig.folder), "tree")

    def seconds(before: list[str]) -> float:
        start, end = output(*before, "sh", "-c", FILES).split()
        return float(end) - float(start)

    tiers: dict[str, list[str]] = {"the host": []}
    tiers |= {name: on(rig, name, "--mount", str(archive)) for name in TIERS}
    each = {name: partial(seconds, argv) for name, argv in tiers.items()}
    rig.report(f"Work on {count} files", "s", rig.turns(each, 3), plot=False)


def network(rig: Rig) -> None:
    size = rig.size(128)
    each = {"the host": partial(rig.download, size, [], f"http://127.0.0.1:{rig.ports['http']}")}
    each |= {name: partial(rig.download, size, on(rig, name), f"http://{NAME}") for name in TIERS}
    rig.report(f"A download of {size} MiB", "GB/s", rig.turns(each, 1), plot=False)


if __name__ == "__main__":
    main(__doc__, nginx, gvisor, microvm, memory, files, network)
