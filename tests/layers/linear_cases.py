"""Linear layers to test, and their results in float64."""

import math

import numpy as np

from fastattn.nn import Linear

from support import normal, widen


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


FORMULAS = {
    None: lambda x: x,
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leakyrelu": lambda x: np.maximum(x, 0.2 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "gelu": gelu_tanh,
    "gelu_tanh": gelu_tanh,
    "gelu_erf": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "fast_gelu": lambda x: x * sigmoid(1.702 * x),
    "silu": lambda x: x * sigmoid(x),
    "swish": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "hsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}
GATES = {
    "glu": "sigmoid",
    "reglu": "relu",
    "geglu": "gelu",
    "geglu_erf": "gelu_erf",
    "swiglu": "silu",
}


def loaded(weight, bias=None, activation=None, quantize=None):
    width = len(weight) // (2 if activation in GATES else 1)
    options = {"activation": activation, "quantize": quantize}
    layer = Linear(weight.shape[1], width, bias=bias is not None, **options)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def random_linear(rng, depth, width, activation=None, quantize=None):
    channels = width * (2 if activation in GATES else 1)
    weight = normal(rng, (channels, depth)) / math.sqrt(depth)
    return loaded(weight, normal(rng, channels), activation, quantize)


def reference(layer, x):
    state = layer.state_dict()
    x, weight, bias = widen(x, state["weight"], state.get("bias", 0))
    y = x @ weight.T + bias
    if layer.activation in GATES:
        gate, value = np.split(y, 2, axis=-1)
        return FORMULAS[GATES[layer.activation]](gate) * value
    return FORMULAS[layer.activation](y)
