"""Starts the servers that the benchmarks call."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def serving(command: list[str], pattern: str) -> Iterator[str]:
    """Runs a server, and gives its address once its output has the port."""
    with tempfile.NamedTemporaryFile("r") as log, Path(log.name).open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            while not (found := re.search(pattern, text := Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(text)
                time.sleep(0.05)
            yield f"127.0.0.1:{found[1]}"
        finally:
            server.terminate()
            server.wait()


def figures_of(command: list[str]) -> dict[str, float]:
    """Runs a program that prints lines of NAME VALUE."""
    lines = subprocess.check_output(command, text=True).splitlines()
    return {name: float(value) for name, value in map(str.split, lines)}
