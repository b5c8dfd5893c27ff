"""Builds the Python guest, in a jail: a wheel's path and our files in, a tar archive out."""

import importlib
import json
import os
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

archive = os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
tool, build = tempfile.mkdtemp(), tempfile.mkdtemp()
zipfile.ZipFile(sys.argv[1]).extractall(tool)
os.chdir(build)
for name, text in json.load(sys.stdin.buffer):
    Path(name).write_text(text, encoding="utf-8")

sys.path.insert(0, tool)
words = "componentize-py -d python.wit -w python componentize bulkhead_guest -o guest.wasm"
sys.argv = words.split()
importlib.import_module("componentize_py").script()

with archive, tarfile.open(fileobj=archive, mode="w|", format=tarfile.GNU_FORMAT) as out:
    out.add("guest.wasm")
    out.add("library")
