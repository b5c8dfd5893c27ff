#!/usr/bin/env python3
"""Prints the licences of all that is linked into the binary, for its packages to carry."""

import html
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LEGAL = re.compile(r"licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def output(command: str) -> str:
    return subprocess.check_output(command.split(), cwd=ROOT, text=True).strip()


def texts_in(folder: Path) -> list[str]:
    """Also from deeper down, where a crate keeps those of the code that it has taken in."""
    files = [path for path in sorted(folder.rglob("*")) if LEGAL.match(path.name)]
    kept = [path for path in files if path.is_file() and path.suffix != ".rs"]
    return [path.read_text(errors="replace").strip() for path in kept]


def crates() -> dict[str, list[str]]:
    """Each text, and the crates that it covers."""
    tree = "cargo tree --locked -p bulkhead -e normal,no-proc-macro --prefix none -f {p}|{l}|"
    # Our own have a path after their version.
    linked = re.findall(r"^(\S+) v(\S+)\|(.*)\|", output(tree), re.MULTILINE)
    cargo = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
    covered = defaultdict(list)
    for name, version, licence in sorted(set(linked)):
        title = f"{name} {version} ({licence})"
        folder = next(cargo.glob(f"registry/src/*/{name}-{version}"), None)
        if folder is None:
            sys.exit(f"the source of {title} is not in {cargo}; build Bulkhead first")
        if not (texts := texts_in(folder)):
            if "Apache-2.0" not in licence or " AND " in licence:
                sys.exit(f"{title} has no licence file, and is not offered under Apache-2.0 alone")
            texts = ["These come with no file of their own. Apache-2.0 is in LICENSE."]
        for text in dict.fromkeys(texts):
            covered[text].append(title)
    return covered


def toolchain() -> dict[str, list[str]]:
    rust = Path(output("rustc --print sysroot")) / "share/doc/rust/COPYRIGHT-library.html"
    page = html.unescape(re.sub(r"<[^>]*>", "", rust.read_text()))
    glibc = output("dpkg-query --show --showformat ${source:Version} libc6-dev")
    source = (
        "It is linked statically, and unchanged. Its source is the package glibc of that version in"
        " the\ndistribution that this was built on, and comes with each release. To use another,"
        " build\nBulkhead's source with it."
    )
    terms = [
        source,
        Path("/usr/share/doc/libc6/copyright").read_text(),
        Path("/usr/share/common-licenses/LGPL-2.1").read_text(),
    ]
    return {
        "\n\n".join(terms): [f"The GNU C Library {glibc} (LGPL-2.1-or-later)"],
        re.sub(r"\n\s*\n", "\n\n", page).strip(): ["Rust's standard library"],
    }


def main() -> None:
    print("Bulkhead's binary includes the following software.")
    for text, titles in (crates() | toolchain()).items():
        print("", "=" * 80, *titles, "-" * 80, text, sep="\n")


if __name__ == "__main__":
    main()
