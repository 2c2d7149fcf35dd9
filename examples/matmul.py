"""Quantizes a matrix, restores it, and multiplies by it on the server."""

import sys

import numpy as np

import quantd

with quantd.Client(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051") as client:
    w = np.full((256, 512), 0.5, np.float16)
    quantized = client.quantize(w, "nf4")
    print(f"{w.nbytes} bytes became {quantized.nbytes}")
    print("largest error:", np.abs(client.dequantize(quantized) - w).max())

    weights = client.put_weights(quantized)
    print("y[0] =", client.matmul(weights, np.ones(512, np.float16))[0])
