"""Keyword arguments that are declared once, and shared by several functions.

A declaration is a TypedDict whose fields are `Annotated[type, Option(...)]`. A function takes it as
`**options: Unpack[Declaration]`, which type checkers understand; `documents` shows the options to
`help()`, and `checked` checks those of a call.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, get_type_hints

if TYPE_CHECKING:
    from typing_extensions import Unpack as Unpack
else:
    Unpack = getattr(typing, "Unpack", type)  # Python 3.10 has none, and any generic will do

Function = TypeVar("Function", bound=Callable[..., Any])
Options: TypeAlias = dict[str, Any]  # checked values, of the options that were given


class Option(NamedTuple):
    """`check(name, value)` raises, or gives the value to keep. It never sees the default."""

    doc: str
    check: Callable[[str, Any], Any] = lambda _, value: value
    default: object = None


@functools.cache
def declared(declaration: type) -> dict[str, Option]:
    hints = get_type_hints(declaration, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


def checked(given: Mapping[str, object], declaration: type) -> Options:
    known, options = declared(declaration), {}
    for name, value in given.items():
        if name not in known:
            raise TypeError(
                f"got an unexpected keyword argument {name!r}; the options are {', '.join(known)}"
            )
        _, check, default = known[name]
        if value is not default:
            options[name] = check(name, value)
    return options


def documents(declaration: type, **defaults: object) -> Callable[[Function], Function]:
    """Spell out `**options` in a function's signature and docstring. Calls cost no more."""

    def document(function: Any) -> Any:
        signature, doc = inspect.signature(function), f"{inspect.getdoc(function)}\n\nArgs:"
        *parameters, _ = signature.parameters.values()
        for name, option in declared(declaration).items():
            kind, default = inspect.Parameter.KEYWORD_ONLY, defaults.get(name, option.default)
            parameters.append(inspect.Parameter(name, kind, default=default))
            doc += f"\n    {name}: {option.doc}"
        function.__signature__, function.__doc__ = signature.replace(parameters=parameters), doc
        return function

    return document
