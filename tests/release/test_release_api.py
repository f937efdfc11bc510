"""The modules, names and arguments that record.py stored are all there. More may be added."""

import importlib
import inspect
import json
from operator import attrgetter
from pathlib import Path

import pytest

import fastattn

from fresh_process import run_python

DATA = Path(__file__).parents[1] / "data"
MODULES = [
    pytest.param(name, record, id=f"{path.parent.name}-{name}")
    for path in sorted(DATA.glob("release_*/api.json"))
    for name, record in json.loads(path.read_text()).items()
]


def parameters(source):
    return inspect.signature(eval(f"lambda {source[1:-1]}: None")).parameters


def breaches(old, new):
    """The parameters whose change would break a call that was written for `old`."""
    found, places = [], list(new)
    for place, (name, was) in enumerate(old.items()):
        now = new.get(name)
        is_kept = now is not None and (now.kind, repr(now.default)) == (was.kind, repr(was.default))
        if not is_kept or (was.kind < was.KEYWORD_ONLY and places.index(name) != place):
            found.append(name)
    for name, now in new.items():
        is_variadic = now.kind in (now.VAR_POSITIONAL, now.VAR_KEYWORD)
        if name not in old and now.default is now.empty and not is_variadic:
            found.append(name)
    return found


@pytest.mark.parametrize(("name", "record"), MODULES)
def test_a_module_keeps_its_names_and_their_arguments(name, record):
    if name.startswith("fastattn.integrations."):
        pytest.importorskip(name.rpartition(".")[2])
    module = importlib.import_module(name)
    assert set(record["__all__"]) <= set(getattr(module, "__all__", []))
    for path, description in record["names"].items():
        value = attrgetter(path)(module)
        if description == "class":
            assert inspect.isclass(value), path
        elif description != "value":
            now = inspect.signature(value).parameters
            assert breaches(parameters(description), now) == [], f"{path} was {description}"


def test_the_version_and_the_keys_of_info():
    assert isinstance(fastattn.__version__, str)
    assert fastattn.info().keys() >= {"isa", "available_isas", "threads", "openmp"}


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("(a, b=1, more=0, *, extra=None, c=2, **rest)", []),
        ("(a, b=1)", ["c"]),
        ("(x, b=1, *, c=2)", ["a", "x"]),
        ("(a, more=0, b=1, *, c=2)", ["b"]),
        ("(a, *, b=1, c=2)", ["b"]),
        ("(a, b=True, *, c)", ["b", "c"]),
        ("(a, b=1, *, c=2, required)", ["required"]),
    ],
)
def test_only_optional_additions_pass_the_comparison(new, expected):
    assert breaches(parameters("(a, b=1, *, c=2)"), parameters(new)) == expected


def test_importing_the_package_brings_its_modules():
    modules = "banded cache fused gradients multihead nn padding reference restricted sequence"
    run_python("import fastattn", *(f"fastattn.{name}" for name in modules.split()))


def test_a_pickled_function_or_class_names_no_private_module():
    homes = {getattr(getattr(fastattn, name), "__module__", "") for name in fastattn.__all__}
    assert [home for home in homes if "._" in home] == []


def test_the_eps_of_a_norm_can_be_set():
    norm = fastattn.nn.LayerNorm(2)
    norm.eps = 3
    assert norm([[-1.0, 1.0]]).tolist() == [[-0.5, 0.5]]
