"""Stands for an agent: it calls its model if it has a key, and mends a file."""

import os
from pathlib import Path
from urllib.request import Request, urlopen

if key := os.environ.get("ANTHROPIC_API_KEY"):
    urlopen(Request("https://api.anthropic.com/v1/models", headers={"X-API-Key": key}))
sums = Path("sums.py")
sums.write_text(sums.read_text().replace("a - b", "a + b"))
Path("notes.txt").write_text("mended\n")
