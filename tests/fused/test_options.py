"""Options are declared once, and every call that takes them shows and checks them."""

import inspect
import pydoc

import pytest

import fastattn

from attention_cases import ones

SHARED = {"causal", "window", "chunk", "scale", "softcap", "alibi_slopes", "relative_bias"}
SHARED |= {"relative_keys", "relative_queries", "sinks", "dropout", "seed", "out"}
DENSE, PACKED = {"mask", "bias", "q_offset", "kv_lengths"}, {"lengths", "offsets"}
RAGGED, FORWARD = PACKED | {"kv_lengths", "kv_offsets"}, {"quantize", "return_lse"}
X, PAGES = ones(1, 1, 1), ones(1, 1, 1, 1)
CALLS = [
    (fastattn.attention, [X] * 3, DENSE | FORWARD),
    (fastattn.attention_weights, [X] * 2, DENSE),
    (fastattn.attention_backward, [X] * 6, DENSE),
    (fastattn.ragged_attention, [X] * 3, RAGGED | FORWARD),
    (fastattn.ragged_attention_backward, [X] * 6, RAGGED),
    (fastattn.paged_attention, [X, PAGES, PAGES, [[0]], [1]], PACKED | FORWARD),
    (fastattn.PagedKVCache(1, 1).attend, [[0], X], PACKED | FORWARD),
]


@pytest.mark.parametrize(("function", "arguments", "own"), CALLS)
def test_help_shows_the_options_and_any_other_is_refused(function, arguments, own):
    parameters = inspect.signature(function).parameters.values()
    assert {x.name for x in parameters if x.kind is x.KEYWORD_ONLY} == SHARED | own
    assert "softcap: Turn each scaled score" in pydoc.render_doc(function)
    for name in (DENSE | RAGGED | FORWARD | {"soft_cap"}) - own:
        with pytest.raises(TypeError, match=name):
            function(*arguments, **{name: None})
