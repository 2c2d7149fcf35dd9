"""The client of quantd, a service that quantizes, dequantizes and multiplies tensors."""

from quantd._aio import AsyncClient
from quantd._client import Client, ServerInfo
from quantd._credentials import Tls
from quantd._errors import InvalidArgumentError, QuantdError, QuantdWarning
from quantd._fleet import Fleet
from quantd._values import Block, BlockLayer, Part, QuantizedTensor, Weights

__all__ = [
    "AsyncClient",
    "Block",
    "BlockLayer",
    "Client",
    "Fleet",
    "InvalidArgumentError",
    "Part",
    "QuantdError",
    "QuantdWarning",
    "QuantizedTensor",
    "ServerInfo",
    "Tls",
    "Weights",
]
