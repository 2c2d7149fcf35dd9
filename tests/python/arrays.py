import numpy as np


def normal(*shape, dtype=np.float16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def same_parts(a, b):
    return a.parts.keys() == b.parts.keys() and all(
        a.parts[name].tobytes() == b.parts[name].tobytes() for name in a.parts
    )
