"""The version that every pickle carries. A later release must open each earlier one."""

from collections.abc import Mapping

PICKLE_FORMAT = 1


def check_format(owner: object, state: Mapping[str, object], newest: int = PICKLE_FORMAT) -> None:
    if state.get("format") not in range(1, newest + 1):
        raise ValueError(
            f"a pickled {type(owner).__name__} must have format {newest} or an earlier one, "
            f"got {state.get('format')}; it may come from a later release"
        )
