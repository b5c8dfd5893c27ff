"""Reads the manual's pages.

A block's language says what is done with it:

    sh, python   It is run, and must succeed.
    console      Its `$ ` lines are run, and must print the other lines. `…` stands for any text.
    toml         It is loaded as a policy.
    text, json, yaml, ini, diff   It is only shown.

A comment on the line above a block changes that:

    <!-- not run: REASON -->   Its `bulkhead` commands are only parsed.
    <!-- serves -->            It runs in the background, until the page's end.
    <!-- file: NAME -->        It is saved for the blocks after it.
    <!-- output -->            The block before it prints this. For `json`: has these fields.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[3]
RUN = {"sh", "console", "python"}
SHOWN = {"toml", "text", "json", "yaml", "ini", "diff"}
MARK = re.compile(r"<!-- (not run|file): (\S.*) -->|<!-- (serves|output) -->")


@dataclass
class Block:
    place: str
    language: str
    code: str
    mark: str
    argument: str

    @property
    def runs(self):
        return self.language in RUN and self.mark in ("", "serves")

    def steps(self):
        """Each command, with what a `console` block shows for it."""
        if self.language != "console":
            return [(self.code, None)]
        found = re.findall(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", self.code, re.MULTILINE)
        assert self.code.startswith("$ "), f"{self.place}: a console block starts with `$ `"
        return found


class Page:
    def __init__(self, path):
        self.path = path
        self.text = path.read_text()
        self.tokens = MarkdownIt("commonmark").enable("table").parse(self.text)

    def place(self, token):
        return f"{self.path.name}:{token.map[0] + 1}"

    def blocks(self):
        for before, token in zip([None, *self.tokens], self.tokens, strict=False):
            if token.type not in ("fence", "code_block"):
                continue
            place, comment = self.place(token), before and before.type == "html_block"
            found = MARK.fullmatch(before.content.strip()) if comment else None
            assert found or not comment, f"{place}: unknown mark {before.content}"
            mark, argument = (found[1] or found[3], found[2] or "") if found else ("", "")
            known = token.info in RUN | SHOWN or mark in ("not run", "file")
            assert known, f"{place}: {token.info!r} is not run; see {__file__}"
            yield Block(place, token.info, token.content, mark, argument)

    def inline(self, *kinds):
        for token in self.tokens:
            yield from ((self.place(token), it) for it in token.children or [] if it.type in kinds)

    def anchors(self):
        """As GitHub makes them."""
        seen = []
        for opening, token in zip(self.tokens, self.tokens[1:], strict=False):
            if opening.type == "heading_open":
                title = "".join(it.content for it in token.children).lower()
                name = re.sub(r"[^\w -]", "", title).replace(" ", "-")
                yield f"{name}-{seen.count(name)}" if name in seen else name
                seen.append(name)


def manual():
    patterns = ["*.md", "docs/*.md", "python/*.md"]
    return [Page(path) for pattern in patterns for path in sorted(ROOT.glob(pattern))]
