"""Runs a PyTorch model's linear layers, feed-forward networks and experts on servers."""

import importlib
import os
from collections.abc import Iterable
from typing import Any

import torch

from quantd._client import Client
from quantd._fleet import Fleet
from quantd._offload.experts import RemoteExperts
from quantd._offload.linear import RemoteLinear, is_linear
from quantd._offload.placer import Placer
from quantd._offload.surgery import Floats, Surgery

__all__ = ["RemoteExperts", "RemoteLinear", "load", "offload"]


def offload(
    model: Any, client: Client | Fleet, scheme: str, *, exclude: Iterable[str] = (), shards: int = 1
) -> Any:
    """Replaces the model's linear layers and experts with remote ones, in place, and returns it.

    Where the server runs blocks, a feed-forward network, a layer of experts and attention's
    projections each take one call. `shards` cuts the first two into so many, for a fleet to spread.

    It leaves layers whose weights another module shares, such as a tied head, and those whose
    names match a regular expression in `exclude`. One that does not fit the scheme stays too, with
    a warning. After an error the model is as it was.
    """
    if is_linear(model):
        return offload(torch.nn.Sequential(model), client, scheme)[0]
    Surgery(model, Floats(model, exclude), Placer(client, scheme, shards)).finish()
    return model


def load(
    checkpoint: str | os.PathLike[str],
    client: Client | Fleet,
    *,
    dtype: torch.dtype | None = None,
    shards: int = 1,
    quantctl: str = "quantctl",
) -> Any:
    """A causal language model of transformers, from a quantized checkpoint's directory or hub id.

    Its quantized layers go to the servers as they are stored. This process keeps no copy of them:
    it reads the files again for a server that lacks them, so those must not change.
    """
    listing = importlib.import_module("quantd._offload.listing").Listing(checkpoint, quantctl)
    build = importlib.import_module("quantd._offload.checkpoint").build
    return build(listing, Placer(client, "", shards), dtype)
