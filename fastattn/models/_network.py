"""The computation: embeddings and layers, and the classifier that rerankers put on top."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fastattn._core.checks import FLOAT32, Array
from fastattn._kernels import Split
from fastattn.fused._visibility import Visibility
from fastattn.models._architectures import Architecture, Fetch, Reach
from fastattn.models._pooling import bounds, pool
from fastattn.nn import LayerNorm, Linear, TransformerEncoderLayer
from fastattn.nn._module import Module
from fastattn.nn._scope import RaggedScope


class Network:
    """Token ids to hidden states."""

    def __init__(self, architecture: Architecture, fetch: Fetch, *, int8: bool) -> None:
        self.architecture = a = architecture
        self._tables = {
            name: fetch(f"{name}.weight", (rows, a.hidden))
            for name, rows in [
                ("words", a.vocabulary),
                ("positions", a.positions),
                ("token_types", a.token_types),
            ]
            if rows and name in a.names
        }
        self._norms: dict[str, LayerNorm] = {
            name: LayerNorm(a.hidden, eps=a.eps)
            for name in ("first_norm", "last_norm")
            if name in a.names
        }
        self._layers = [
            TransformerEncoderLayer(
                a.hidden,
                a.inner,
                a.heads,
                hidden_act=a.activation,
                layer_norm_eps=a.eps,
                norm_first=a.norm_first,
            )
            for _ in a.layers
        ]
        if a.norm_first and a.layers:
            self._layers[0]._layernorm1 = None  # the embeddings' norm has just run
        if int8:
            for layer in self._layers:
                layer._use_int8()
        _load(self._parts(), fetch)
        self._reaches = {reach: self._sides_and_turns(reach) for reach in set(a.layers)}

    def __call__(self, ids: Array, types: Array | None, split: Split) -> Array:
        """No id may be negative, and no sequence longer than the model takes."""
        try:
            x = self._embedded(ids, types, split)
        except IndexError as error:
            raise ValueError(
                f"tokenizer.json gives a token or a type that has no embedding ({error})"
            ) from None
        self._norms["first_norm"]._forward(x, x)
        scopes = {reach: RaggedScope(split, split, *how) for reach, how in self._reaches.items()}
        for layer, reach in zip(self._layers, self.architecture.layers, strict=True):
            x = layer._forward(x, scopes[reach])[0]
        return self._norms["last_norm"]._forward(x, x) if "last_norm" in self._norms else x

    def state(self) -> dict[str, Array]:
        tables = {f"{name}.weight": table for name, table in self._tables.items()}
        return tables | _state(self._parts())

    def _parts(self) -> dict[str, Module]:
        return {**self._norms, **{f"layers.{i}": layer for i, layer in enumerate(self._layers)}}

    def _embedded(self, ids: Array, types: Array | None, split: Split) -> Array:
        x: Array = self._tables["words"].take(ids, axis=0)
        if (table := self._tables.get("token_types")) is not None:
            x += table[0] if types is None else table.take(types, axis=0)
        if (table := self._tables.get("positions")) is not None:
            x += table.take(self._positions(ids, split), axis=0)
        return x

    def _positions(self, ids: Array, split: Split) -> Array:
        padding_id = self.architecture.padding_id
        if padding_id is None and split.count == 1:
            return np.arange(len(ids))
        starts, ends = bounds(split)
        starts = starts.repeat(ends - starts)
        if padding_id is None:
            return np.arange(len(ids)) - starts
        counted = ids != padding_id
        before = counted.cumsum() - counted
        return np.where(counted, before - before[starts] + padding_id + 1, padding_id)

    def _sides_and_turns(self, reach: Reach) -> tuple[Visibility, Array | None]:
        a = self.architecture
        sides = Visibility(window=(reach.window, reach.window), q_offset=0)
        if reach.theta is None:
            return sides, None
        # The angles are rounded to float32 at each step, as they were in training.
        dim = a.hidden // a.heads
        exponents = np.arange(0, dim, 2, dtype=FLOAT32) / np.float32(dim)
        periods = (reach.theta ** exponents.astype(np.float64)).astype(FLOAT32)
        angles = np.arange(a.positions, dtype=FLOAT32)[:, None] * (1 / periods)
        return sides, np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


class Classifier:
    """Hidden states to each sequence's logits."""

    def __init__(self, architecture: Architecture, fetch: Fetch, labels: int) -> None:
        self._architecture = a = architecture
        activation = None if a.head_activation == "tanh" else a.head_activation
        self._head = Linear(a.hidden, a.hidden, activation=activation)
        self._norm = LayerNorm(a.hidden, eps=a.eps) if "head_norm" in a.names else None
        self._classifier = Linear(a.hidden, labels)
        _load(self._parts(), fetch)

    def __call__(self, hidden: Array, split: Split) -> Array:
        x = self._head._forward(pool(self._architecture.head_pooling, hidden, split))
        if self._head.activation is None:
            np.tanh(x, out=x)
        return self._classifier._forward(self._norm._forward(x, x) if self._norm else x)

    def state(self) -> dict[str, Array]:
        return _state(self._parts())

    def _parts(self) -> dict[str, Module]:
        parts = {"head": self._head, "head_norm": self._norm, "classifier": self._classifier}
        return {name: part for name, part in parts.items() if part}


def _load(parts: Mapping[str, Module], fetch: Fetch) -> None:
    """One part at a time, so that little is held besides the packed weights."""
    for prefix, part in parts.items():
        shapes = part._shapes("", "fastattn", {})
        part.load_state_dict({name: fetch(f"{prefix}.{name}", shapes[name]) for name in shapes})


def _state(parts: Mapping[str, Module]) -> dict[str, Array]:
    return {
        f"{prefix}.{name}": value
        for prefix, part in parts.items()
        for name, value in part.state_dict().items()
    }
