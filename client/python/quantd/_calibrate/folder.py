"""The folder in which finished blocks wait for the converter, which writes the output from them.

client/convert/calibration.h describes its files.
"""

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
import torch

_BLOCKS = "block-*.safetensors"
_FILES = (_BLOCKS, "block.part", "plan.json", "recipe")


class Folder:
    """It lies beside the output. It is kept only while it has work that the output lacks."""

    def __init__(
        self, model: Path, out: Path, quantctl: str, flags: list[str], recipe: str
    ) -> None:
        if (program := shutil.which(quantctl)) is None:
            raise ValueError(f"cannot find {quantctl!r}; put it on the PATH, or give --quantctl")
        out = out.resolve()
        self._path = out.with_name(f"{out.name}.calibration")
        self._recipe = recipe
        self._command = [program, "quantize", str(model.resolve()), str(out), *flags]
        self._command += ["--method=search", "--skip-error", f"--calibration={self._path}"]

    def __enter__(self) -> Self:
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            lock = os.open(self._path, os.O_RDONLY)
            stack.callback(os.close, lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another calibration is using {self._path}") from None
            self._claim()
            self._lock = stack.pop_all()
        return self

    def _claim(self) -> None:
        recipe = self._path / "recipe"
        if not recipe.exists() and any(self._path.iterdir()):
            raise ValueError(f"{self._path} is in the way; move it, or name another output")
        if not any(self._path.glob(_BLOCKS)):
            recipe.write_text(self._recipe, "ascii")
        elif recipe.read_text("ascii") != self._recipe:
            raise self._stale("other text or options")

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None or not any(self._path.glob(_BLOCKS)):
            for pattern in _FILES:
                for path in self._path.glob(pattern):
                    path.unlink()
            if not any(self._path.iterdir()):
                self._path.rmdir()
        self._lock.close()

    def plan(self) -> dict[str, Any]:
        self._convert("--dry-run", stdout=subprocess.DEVNULL)
        return dict(json.loads((self._path / "plan.json").read_bytes()))

    def write_output(self) -> None:
        self._convert()

    def has(self, block: int) -> bool:
        return self._file(block).exists()

    def load(self, block: int, keys: set[str]) -> dict[str, torch.Tensor]:
        """The parts of the matrices with these keys, from an earlier run."""
        path = self._file(block)
        try:
            parts = safetensors.torch.load(path.read_bytes())
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}); remove it") from None
        if {name.rpartition("/")[0] for name in parts} != keys:
            raise self._stale("another model")
        return parts

    def save(self, block: int, parts: dict[str, torch.Tensor]) -> None:
        unfinished = self._path / "block.part"
        with unfinished.open("wb") as file:
            file.write(safetensors.torch.save(parts))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(self._file(block))

    def _file(self, block: int) -> Path:
        return self._path / _BLOCKS.replace("*", f"{block:04}")

    def _stale(self, what: str) -> ValueError:
        return ValueError(f"{self._path} was begun with {what}; remove it, or name another output")

    def _convert(self, *flags: str, stdout: int | None = None) -> None:
        done = subprocess.run([*self._command, *flags], stdout=stdout, stderr=subprocess.PIPE)
        if done.returncode != 0:
            said = done.stderr.decode(errors="replace").partition("\nRun with --help")[0].strip()
            raise ValueError(said or f"quantctl ended with status {done.returncode}")
