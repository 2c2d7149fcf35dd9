"""A quantized checkpoint's tensors, where they lie in its files. `quantctl layers` finds them."""

import base64
import functools
import json
import os
import shutil
import subprocess
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from quantd._arrays import Buffer, size_of
from quantd._errors import InvalidArgumentError
from quantd._offload.activations import as_slice
from quantd._values import QuantizedTensor


class Stored(NamedTuple):
    """`transposed` says whether the plain model has its two dimensions the other way round."""

    tensor: QuantizedTensor
    transposed: bool

    @property
    def plain_shape(self) -> tuple[int, ...]:
        *first, rows, cols = self.tensor.shape
        return (*first, cols, rows) if self.transposed else (*first, rows, cols)

    def rows_of(self, index: int, rows: range) -> QuantizedTensor | None:
        """Of one matrix in a stack; None unless each row has its own share of every part."""
        whole = self.tensor
        if any(part.shape[:2] != whole.shape[:2] for part in whole.parts.values()):
            return None
        parts = {name: part[index, as_slice(rows)] for name, part in whole.parts.items()}
        return QuantizedTensor(whole.scheme, whole.dtype, (len(rows), whole.shape[2]), parts)


class Listing:
    """`tensors` has a PyTorch tensor or a Stored for each of the plain model's keys."""

    def __init__(self, checkpoint: str | os.PathLike[str], quantctl: str) -> None:
        if (program := shutil.which(quantctl)) is None:
            raise InvalidArgumentError(f"cannot find {quantctl!r}; put it on the PATH, or name it")
        done = subprocess.run([program, "layers", "--", checkpoint], capture_output=True)
        if done.returncode != 0:
            said = done.stderr.decode(errors="replace").strip()
            raise InvalidArgumentError(said or f"quantctl ended with status {done.returncode}")
        listed = json.loads(done.stdout)
        self.folder = Path(checkpoint if Path(checkpoint).is_dir() else listed["folder"])
        self.config: str = listed["config"]
        self._mapped = functools.cache(lambda name: np.memmap(self.folder / name, np.uint8, "r"))
        opened: Any = functools.cache(lambda name: safetensors.safe_open(self.folder / name, "pt"))
        self.tensors: dict[str, Any] = {
            name: self._stored(one)
            if "parts" in one
            else opened(one["file"]).get_tensor(one["key"])
            for name, one in listed["tensors"].items()
        }

    def _stored(self, listed: dict[str, Any]) -> Stored:
        parts = {name: self._part(part) for name, part in listed["parts"].items()}
        tensor = QuantizedTensor(listed["scheme"], listed["dtype"], tuple(listed["shape"]), parts)
        return Stored(tensor, listed["transposed"])

    def _part(self, listed: dict[str, Any]) -> Any:
        dtype, shape = listed["dtype"], tuple(listed["shape"])
        if "base64" in listed:
            data = np.frombuffer(base64.b64decode(listed["base64"]), np.uint8)
        else:
            data = self._mapped(listed["file"])[listed["offset"] :][: size_of(dtype, shape)]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return Buffer(dtype, shape, data).to_array("cpu")
