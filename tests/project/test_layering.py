"""Which module may import which, wherever the import stands: in a function, a stub or a guard."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = "fastattn"
PACKAGE = Path(__file__).parents[2] / ROOT

OPERATORS = """
    banded restricted _streams sequence padding runtime cuda _gpu fused cache gradients multihead
    rotary
"""
# From the bottom up. The names in one string may import each other, and any row below their own.
# `__init__` gathers the public names, so only the top rows may import the package itself.
LAYERS = [
    ["_kernels"],
    ["_core"],
    [OPERATORS],
    ["_blocks"],
    ["nn", "models"],
    ["__init__"],
    ["integrations", "_cli"],
    ["__main__"],
]
# The twins share no code with what they check.
APART = "reference"

HEIGHT_AND_GROUP = {
    name: (height, group)
    for height, row in enumerate(LAYERS)
    for group in row
    for name in group.split()
}


def import_graph(package):
    """For each module of the package, the modules of the package that it imports."""
    files = {
        path: ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for path in sorted([*package.rglob("*.py"), *package.rglob("*.pyi")])
    }
    graph = {name.removesuffix(".__init__"): set() for name in files.values()}
    for path, name in files.items():
        tree = ast.parse(path.read_text(encoding="utf-8"))
        imported = imports_in(tree, name.rpartition(".")[0], graph)
        graph[name.removesuffix(".__init__")] |= {x for x in imported if x.split(".")[0] == ROOT}
    return graph


def imports_in(tree, parent, modules):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), parent)
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                yield submodule if submodule in modules else source


def family(module):
    return "__init__" if module == ROOT else module.split(".")[1]


def unplaced(graph):
    return sorted(module for module in graph if family(module) not in [*HEIGHT_AND_GROUP, APART])


def may_import(user, used):
    if APART in (user, used):
        return user in (APART, "__init__") and used == APART
    if not {user, used} <= HEIGHT_AND_GROUP.keys():
        return False
    (height, group), (used_height, used_group) = HEIGHT_AND_GROUP[user], HEIGHT_AND_GROUP[used]
    return used_height < height or used_group == group


def forbidden(graph):
    return sorted(
        f"{module} -> {used}"
        for module, imported in graph.items()
        for used in imported
        if not may_import(family(module), family(used))
    )


def circle(graph):
    """The modules of some import circle, or none."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return sorted(set(error.args[1]))
    return []


@pytest.fixture(scope="module")
def graph():
    graph = import_graph(PACKAGE)
    assert f"{ROOT}._kernels" in graph[f"{ROOT}.runtime"]
    return graph


def test_every_module_has_a_layer(graph):
    assert unplaced(graph) == []


def test_each_layer_imports_only_those_below(graph):
    assert not forbidden(graph), "\n".join(forbidden(graph))


def test_there_is_no_import_circle(graph):
    assert not circle(graph), ", ".join(circle(graph))


SOUND_TREE = {
    "__init__.py": "from fastattn import nn, reference\nfrom fastattn.banded import band",
    "_kernels.pyi": "import numpy",
    "_core/checks.py": "from fastattn import _kernels",
    "banded.py": "from fastattn._core import checks",
    "sequence.py": "import fastattn.banded",
    "nn/__init__.py": "from fastattn.nn import _calls",
    "nn/_calls.py": "from . import _layers",
    "nn/_layers.py": "from ..banded import band",
    "models/__init__.py": "from fastattn import sequence",
    "reference/__init__.py": "from fastattn.reference._band import band",
    "reference/_band.py": "",
    "_cli/__init__.py": "import fastattn.models\nfrom fastattn import band",
}
LATE = "def f():\n    {}".format
GUARDED = "if TYPE_CHECKING:\n    {}".format


@pytest.fixture
def made_up(tmp_path):
    def graph_with(changes):
        for name, code in (SOUND_TREE | changes).items():
            path = tmp_path / ROOT / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code)
        return import_graph(tmp_path / ROOT)

    return graph_with


def test_a_sound_tree_passes(made_up):
    graph = made_up({})
    assert (unplaced(graph), forbidden(graph), circle(graph)) == ([], [], [])


@pytest.mark.parametrize(
    ("file", "code", "fault"),
    [
        ("_core/checks.py", "import fastattn.banded", "_core.checks -> fastattn.banded"),
        ("_core/checks.py", LATE("from ..nn import x"), "_core.checks -> fastattn.nn"),
        ("_kernels.pyi", "from fastattn._core import checks", "_kernels -> fastattn._core.checks"),
        ("banded.py", GUARDED("from fastattn import nn"), "banded -> fastattn.nn"),
        ("banded.py", "from fastattn import reference", "banded -> fastattn.reference"),
        ("sequence.py", "from fastattn import band", "sequence -> fastattn"),
        ("models/__init__.py", "from ..nn import _layers", "models -> fastattn.nn._layers"),
        ("nn/_layers.py", "from fastattn import models", "nn._layers -> fastattn.models"),
        ("reference/_band.py", "from .. import _kernels", "reference._band -> fastattn._kernels"),
        ("reference/_band.py", GUARDED("import fastattn"), "reference._band -> fastattn"),
    ],
)
def test_a_forbidden_import_is_found(made_up, file, code, fault):
    assert forbidden(made_up({file: code})) == [f"fastattn.{fault}"]


@pytest.mark.parametrize("placed", [str, LATE, GUARDED], ids=["plain", "late", "guarded"])
def test_a_circle_is_found(made_up, placed):
    graph = made_up({"nn/_layers.py": placed("from fastattn.nn._calls import call")})
    assert circle(graph) == ["fastattn.nn._calls", "fastattn.nn._layers"]


def test_a_module_outside_the_table_is_found(made_up):
    assert unplaced(made_up({"extra/tool.py": ""})) == ["fastattn.extra.tool"]
