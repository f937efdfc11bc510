"""The GPU path, to which operators come when they are given GPU arrays. Nothing here is public."""

from typing import TYPE_CHECKING

from numpy import ndarray

__all__ = ["holds_any", "operators"]


def holds_any(*arrays: object) -> bool:
    """Whether any of these results of `checks.as_array` is on a GPU."""
    for array in arrays:  # noqa: SIM110, as a generator would slow tiny calls
        if type(array) is not ndarray:
            return True
    return False


if TYPE_CHECKING:
    from fastattn.cuda import _operators as operators
else:

    def __getattr__(name):
        """`operators` imports CuPy, and so is loaded only for the first GPU array."""
        if name != "operators":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import fastattn.cuda._operators as operators

        return operators
