"""Prints what a `gateway` or a `worker` needs, from the pyproject.toml in the current folder."""

import re
import sys
import tomllib
from pathlib import Path

WORKER_ONLY = """accelerate diffusers gguf greenlet isal jinja2 llguidance numba protobuf
safetensors sentencepiece tokenizers torch transformers""".split()

if __name__ == "__main__":
    left_out = {"gateway": WORKER_ONLY, "worker": []}[sys.argv[1]]
    for line in tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]:
        if re.split(r"[^\w-]", line)[0] not in left_out:
            print(line)
