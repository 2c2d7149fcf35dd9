"""The module that native/module.cc makes. An array is flat uint8, or (address, size) on a GPU."""

from typing import Any

import numpy as np
import numpy.typing as npt

def describe(request: bytes, /) -> bytes: ...

class Call:
    def __init__(
        self,
        seconds: float | None,
        metadata: dict[str, str],
        cuda_stream: int | None,
        cancellable: bool,
        takes_signals: bool,
        /,
    ) -> None: ...
    def cancel(self) -> None: ...

class Request:
    def __init__(self, rpc: str, message: bytes, /) -> None: ...
    def outputs(self) -> bytes: ...

class Weights:
    def __init__(self, put: Request, inputs: dict[str, Any], handle: str, /) -> None: ...

class Product:
    def __init__(
        self,
        weights: Weights,
        x_type: int,
        shape: tuple[int, ...],
        bias: int,
        output: int,
        reproducible: bool,
        activations: int,
        /,
    ) -> None: ...
    @property
    def dtype(self) -> int: ...
    @property
    def shape(self) -> list[int]: ...

class Application:
    def __init__(self, weights: Weights, request: Request, /) -> None: ...
    def outputs(self) -> bytes: ...

class Connection:
    def __init__(
        self,
        address: str,
        tls: list[bytes] | None,
        token: str,
        token_file: bytes,
        connections: int,
        retry_seconds: float,
        staging_bytes: int,
        /,
    ) -> None: ...
    def unary(self, call: Call, rpc: str, request: bytes, /) -> bytes: ...
    def run(
        self, call: Call, request: Request, inputs: dict[str, Any], outputs: dict[str, Any], /
    ) -> tuple[str, dict[str, int], list[str]]: ...
    def multiply(
        self,
        call: Call,
        weights: Weights,
        handle: str,
        product: Product,
        x: Any,
        y: Any,
        bias: Any,
        x_stats: Any,
        /,
    ) -> str: ...
    def put_block(self, call: Call, block: Weights, handle: str, /) -> str: ...
    def apply(
        self,
        call: Call,
        weights: Weights,
        handle: str,
        application: Application,
        inputs: dict[str, Any],
        outputs: dict[str, Any],
        /,
    ) -> str: ...
    def allocate(self, call: Call, size: int, /) -> npt.NDArray[np.uint8]: ...
    def share(self, call: Call, array: Any, /) -> None: ...
