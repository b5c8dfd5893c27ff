"""What is checked without running an example. Each check yields its complaints."""

import re
import shlex
import subprocess
import sys
from functools import cache
from itertools import pairwise, takewhile

from pages import ROOT, Page, manual

FLAG = r"(?<![\w-])--[a-z][a-z0-9-]*"


def bulkhead(*words, stdin=""):
    command = ["bulkhead", *words]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)


@cache
def described(*path):
    """A subcommand's own subcommands, and its flags with whether each takes a value."""
    text = bulkhead(*path, "--help").stdout
    listed = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    children = [it for it in re.findall(r"^  (\S+)", listed, re.MULTILINE) if it != "help"]
    return children, dict(re.findall(rf"^ +(?:-\w, )?({FLAG})( <)?", text, re.MULTILINE))


def subcommands(*path):
    yield path
    for child in described(*path)[0]:
        yield from subcommands(*path, child)


def links(pages):
    reached = set()
    for page in pages:
        for place, link in page.inline("link_open", "image"):
            target = link.attrs.get("href") or link.attrs["src"]
            if target.startswith("https://"):
                continue
            name, _, anchor = target.partition("#")
            path = (page.path.parent / name).resolve() if name else page.path
            if not path.exists() or (anchor and anchor not in Page(path).anchors()):
                yield f"{place}: nothing is at {target}"
            if page.path == ROOT / "README.md":
                reached.add(path)
    for page in pages:
        if page.path.parent.name == "docs" and page.path not in reached:
            yield f"README.md does not list {page.path.name}"


def policies(pages):
    for block in (block for page in pages for block in page.blocks()):
        if block.language == "toml" and block.mark != "not run":
            ran = bulkhead("policy", "show", "--policy", "/dev/stdin", stdin=block.code)
            if ran.returncode:
                yield f"{block.place}: {ran.stderr}"


def calls(script):
    """The words after each `bulkhead` that a script starts, up to the sandbox's own command."""
    # A comment takes one line end with it.
    script = "\n" + script.replace("\\\n", " ").replace("\n", "\n\n")
    lexer = shlex.shlex(script, posix=True, punctuation_chars="();&|<>\n")
    lexer.whitespace, lexer.whitespace_split = " \t", True
    words = list(lexer)

    def ends(word):
        return word == "--" or re.fullmatch(r"[();&|<>\n]+", word)

    for at, word in enumerate(words[1:]):
        starts = ends(words[at]) or re.fullmatch(r"sudo|exec|[A-Z_0-9]+=.*", words[at])
        if word in ("bulkhead", "scripts/bulkhead") and starts:
            yield list(takewhile(lambda it: not ends(it), words[at + 2 :]))


def refusal(words):
    """`--help` comes last, so that the parser reads all else and the command does nothing."""
    ran = bulkhead(*words, "--help")
    if "Usage:" not in ran.stdout:
        return ran.stderr or "`--help` was taken as the command's own; put `--` before the command"
    # The values of the policy's flags are read later, by the loader.
    shared, own = described("policy", "show")[1], []
    for flag, value in pairwise(words):
        if shared.get(flag) and flag != "--policy" and "$" not in value:
            own += [flag, value]
    ran = bulkhead("policy", "show", "--no-policy", *own)
    return ran.stderr if ran.returncode else ""


def commands(pages):
    for page in pages:
        for block in page.blocks():
            if block.mark == "not run" and block.language in ("sh", "console"):
                found = (words for script, _ in block.steps() for words in calls(script))
                yield from (f"{block.place}: {why}" for why in map(refusal, found) if why)
        for place, span in page.inline("code_inline"):
            if span.content.startswith("bulkhead "):
                yield from (f"{place}: no {word} in `{span.content}`" for word in unknown(span))


def unknown(span):
    """The words that the binary does not know, in a synopsis or a mention."""
    text, path = span.content.partition(" -- ")[0], ()
    for word in text.split()[1:]:
        if not described(*path)[0] or not re.fullmatch(r"[a-z]+", word):
            break
        if word not in described(*path)[0]:
            return [word]
        path += (word,)
    return [flag for flag in re.findall(FLAG, text) if flag not in described(*path)[1]]


def coverage(pages):
    text = "\n".join(page.text for page in pages)
    flags = {*re.findall(FLAG, text), "--help", "--version"}
    code = [span.content for page in pages for _, span in page.inline("code_inline")]
    code += [block.code for page in pages for block in page.blocks()]
    words = set(re.findall(r"[a-z-]+", " ".join(code)))
    for path in subcommands():
        for word in {*path[-1:]} - words | described(*path)[1].keys() - flags:
            yield f"the manual lacks {word}, of `bulkhead {' '.join(path)}`"


def promises(pages):
    """A test is named `FOLDER/FILE::FUNCTION` or `FOLDER/FILE`, in a table's last column."""
    rows = [it for page in pages if page.path.name == "promises.md" for it in page.text.split("\n")]
    for row in rows:
        if not row.startswith("| ") or row.startswith("| Promise"):
            continue
        names = re.findall(r"`([^`]+)`", row.split(" | ")[-1])
        if not names:
            yield f"no test is named in {row}"
        for name in names:
            file, _, function = name.partition("::")
            path = ROOT / ("" if file.startswith("crates/") else "crates/bulkhead/tests") / file
            path = path.with_suffix(path.suffix or ".rs")
            source = path.read_text() if path.exists() else ""
            if not source or (function and not re.search(rf"(fn|def) {function}\(", source)):
                yield f"there is no test {name}"


if __name__ == "__main__":
    sys.exit("\n".join(globals()[sys.argv[1]](manual())) or 0)
