"""The lock covers what make installs."""

import re
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

FOLDER = Path(__file__).parents[2] / "requirements"
FOR_USERS_ONLY = ("cuda", "torch", "transformers")


def lines(path):
    return [line for line in path.read_text().splitlines() if not line.startswith("#")]


def applicable(texts, extras=()):
    return [
        requirement
        for requirement in map(Requirement, texts)
        if not requirement.marker
        or any(requirement.marker.evaluate({"extra": extra}) for extra in ["", *extras])
    ]


def test_the_lock_holds_only_exact_public_versions():
    pin = re.compile(r"[\w-]+==[\w.]+( ; [^/]+)?")
    assert [line for line in lines(FOLDER / "lock.txt") if not pin.fullmatch(line)] == []


def test_every_listed_package_and_its_installed_dependencies_are_locked():
    locked = {
        canonicalize_name(pin.name): str(pin.specifier).removeprefix("==")
        for pin in applicable(lines(FOLDER / "lock.txt"))
    }
    lists = [path for path in FOLDER.glob("*.txt") if path.stem not in ("lock", *FOR_USERS_ONLY)]
    waiting, seen = applicable(line for path in lists for line in lines(path)), set()
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        assert name in locked, f"{name} is not locked: run make lock UPGRADE="
        assert requirement.specifier.contains(locked[name], prereleases=True), requirement
        if str(requirement) not in seen:
            seen.add(str(requirement))
            for found in metadata.distributions(name=name):
                if found.version.partition("+")[0] == locked[name]:
                    waiting += applicable(found.requires or [], requirement.extras)
