"""Has the server quantize a block's matrices, and puts the result in their place."""

import collections
import re
import warnings
from collections.abc import Callable

import torch

from quantd import Client, QuantdError, QuantdWarning, QuantizedTensor
from quantd._arrays import short_name
from quantd._calibrate.inputs import Moments
from quantd._calibrate.matrices import Matrix

Parts = dict[str, torch.Tensor]
_UNSEEN = (
    "no input was seen for its columns, so it was only searched: no token reached it, or the"
    " export keeps it transposed"
)


class Solver:
    def __init__(self, client: Client, signed_scales: bool, repeated: set[str]) -> None:
        """A `repeated` key stands for several matrices, which all get the first one's parts."""
        self._client = client
        self._signed_scales = signed_scales
        self._repeated = repeated
        self._first: Parts = {}
        # The keys of the matrices that are quantized.
        self.done: set[str] = set()
        # By their text without its numbers: the matrices that each was given for.
        self._warnings: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)

    def quantize(
        self, matrices: list[Matrix], moments_of: Callable[[torch.Tensor], Moments | None]
    ) -> Parts:
        """The parts are named as the converter wants them."""
        groups = collections.defaultdict(list)
        for matrix in {matrix.key: matrix for matrix in matrices}.values():
            groups[moments_of(matrix.view), matrix.scheme, matrix.dtype].append(matrix)
        parts: Parts = {}
        for (moments, _, _), group in groups.items():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", QuantdWarning)
                try:
                    tensors = self._solve(group, moments)
                except QuantdError as error:
                    raise QuantdError(f"{group[0].name}: {error}", error.code) from None
            texts = [str(one.message) for one in caught if one.category is QuantdWarning]
            for matrix, tensor in zip(group, tensors, strict=True):
                parts |= {
                    f"{matrix.key}/{name}": matrix.as_stored(part.to("cpu", copy=True))
                    for name, part in tensor.parts.items()
                }
                for text in texts if moments else [_UNSEEN]:
                    self._warnings[re.sub(r"\d+", "", text)].append((matrix.name, text))
        return parts

    def _solve(self, group: list[Matrix], moments: Moments | None) -> list[QuantizedTensor]:
        scheme, signed = group[0].scheme, self._signed_scales
        weights = [matrix.view for matrix in group]
        weights = [w.to(group[0].dtype) for w in (moments.fitted(weights) if moments else weights)]
        if moments and scheme.partition(":")[0] not in ("nf4", "fp4", "fp8"):
            return self._client.quantize_layers(
                weights,
                scheme,
                hessian=moments.hessian(),
                tokens=moments.tokens,
                signed_scales=signed,
            )
        importance = moments.powers() if moments else None
        return [
            self._client.quantize(
                w, scheme, method="search", importance=importance, signed_scales=signed
            )
            for w in weights
        ]

    def apply(self, matrices: list[Matrix], parts: Parts) -> None:
        by_key: dict[str, Parts] = collections.defaultdict(dict)
        for name, part in parts.items():
            key, _, leaf = name.rpartition("/")
            by_key[key][leaf] = (
                self._first.setdefault(name, part) if key in self._repeated else part
            )
        for matrix in matrices:
            dtype, shape = short_name(matrix.dtype, matrix.name), tuple(matrix.view.shape)
            near = {leaf: part.to(matrix.view.device) for leaf, part in by_key[matrix.key].items()}
            tensor = QuantizedTensor(matrix.scheme, dtype, shape, near)
            matrix.view.copy_(matrix.as_viewed(self._client.dequantize(tensor)))
        self.done.update(by_key)

    def warnings(self) -> list[str]:
        """One for each kind."""
        return [
            f"{name!r}: {text}" + (f"; likewise {len(rest)} more" if rest else "")
            for (name, text), *rest in self._warnings.values()
        ]
