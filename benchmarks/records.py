"""Raw results as JSON Lines, and tables made from them."""

import json
import os
from pathlib import Path

RESULTS = Path(__file__).parent / "results"


def read(path):
    """The records so far. A last line that a kill cut short is left out."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]


def append(path, record):
    path.parent.mkdir(parents=True, exist_ok=True)
    torn = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a") as file:
        file.write(" cut short\n" * torn + json.dumps(record) + "\n")


def machine():
    import jax

    device = jax.devices()[0]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{device.platform} ({device.device_kind}), {cores} host cores, JAX {jax.__version__}"


def table(header, rows):
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
