"""The version that every pickle carries. A later release must open each earlier one."""

from collections.abc import Mapping

PICKLE_FORMAT = 1


def check_format(owner: object, state: Mapping[str, object]) -> None:
    if state.get("format") != PICKLE_FORMAT:
        raise ValueError(
            f"a pickled {type(owner).__name__} must have format {PICKLE_FORMAT}, "
            f"got {state.get('format')}; it may come from a later release"
        )
