"""Token ids to hidden states."""

import numpy as np
from numpy.typing import ArrayLike

from fastattn._core import checks, splits
from fastattn._core.checks import FLOAT32, Array
from fastattn.models._model import Model


class Encoder(Model):
    """A checkpoint's transformer, without a tokenizer, pooling or head."""

    _texts_per_item = 0

    def __call__(
        self,
        token_ids: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
    ) -> Array:
        """The last hidden states, (tokens, hidden), of sequences that are laid end to end."""
        architecture = self._architecture
        ids = _ids("token_ids", token_ids, architecture.vocabulary)
        split = splits.split_rows(len(ids), lengths, offsets)
        if split.longest > self.max_length:
            raise ValueError(
                f"a sequence must have at most {self.max_length} tokens, got {split.longest}"
            )
        types = None
        if token_type_ids is not None:
            types = _ids("token_type_ids", token_type_ids, max(architecture.token_types, 1))
            checks.expect_shape("token_type_ids", types, ids.shape, "that of token_ids")
        if not len(ids):
            return np.empty((0, architecture.hidden), FLOAT32)
        return np.ascontiguousarray(self._network(ids, types, split))


def _ids(name: str, value: ArrayLike, count: int) -> Array:
    ids = checks.integers(name, value)
    if ids.ndim != 1:
        raise checks.wrong_shape(name, ids, "(tokens,), without padding")
    if ids.size and (ids.min() < 0 or ids.max() >= count):
        index = ((ids < 0) | (ids >= count)).argmax()
        raise ValueError(f"{name}[{index}] must be from 0 to {count - 1}, got {ids[index]}")
    return ids
