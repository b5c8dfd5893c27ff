"""The servers that the network tests reach, all on loopback.

Usage: python mock FOLDER SERVER...

Prints their ports as one line of JSON, and runs until its input ends. FOLDER gets ca.pem, the
certificates, and seen.jsonl: a line for each request. $VALUE is the credential that they want.
"""

import importlib
import json
import sys
from pathlib import Path

import common

common.begin(Path(sys.argv[1]))
ports: dict[str, int] = {}
for name in sys.argv[2:]:
    ports |= importlib.import_module(f"{name}_server").start()
print(json.dumps(ports), flush=True)
sys.stdin.read()
