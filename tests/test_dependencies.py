"""What the code imports is declared and locked, and what it uses of a library's insides is known."""

import ast
import functools
import importlib
import inspect
import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import aiohttp
import aiohttp.web
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parent.parent
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PRODUCT = SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
FOLDERS = {"runtime": PRODUCT, "lab": ["lab", "release"], "bench": ["bench"], "fuzz": ["tests"]}
"""By the extra that their code runs with."""

AIOHTTP_PRIVATE = {
    "_handle_request": "no hook tells a connection when a request begins and ends, and so what memory it holds",
    "_messages": "requests that were parsed and wait their turn count against the memory budget",
    "_send_headers_immediately": "a streamed reply's head leaves in one packet with the first piece of its body",
    "_waiter": "shows that a request's head is unfinished; aiohttp limits each line of it, but not their sum",
    "LineTooLong": "tells a head that is too large, which gets 431, from one that is malformed",
}
AIOHTTP_UNDOCUMENTED = {
    "output_size": "tells whether a reply has begun, after which an error can only abort it",
    "writing_paused": "a watch that has caught up is written to without its task, while the socket has room",
    "connection_lost": "after a 101 the socket is taken from aiohttp, which must be told to forget it",
}


def declared(extra):
    """With all that it includes."""
    project = SETTINGS["project"]
    if extra == "runtime":
        return {canonicalize_name(each.name): each for each in map(Requirement, project["dependencies"])}
    found = declared("runtime")
    for each in map(Requirement, project["optional-dependencies"][extra]):
        found |= declared(*each.extras) if each.name == "yurthub" else {canonicalize_name(each.name): each}
    return found


def locked(name):
    text = (ROOT / "requirements" / f"{name}.txt").read_text()
    found = {package: Version(version) for package, version in re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE)}
    for included in re.findall(r"^-r (\w+)\.txt$", text, re.MULTILINE):
        found |= locked(included)
    return found


@functools.cache
def nodes_of(path):
    wanted = ast.Import | ast.ImportFrom | ast.Attribute | ast.ClassDef
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, wanted)]


@pytest.fixture(scope="module", autouse=True)
def _free_the_trees():
    yield
    nodes_of.cache_clear()


def nodes(folders):
    for path in sorted(path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in nodes_of(path):
            yield path, node


@pytest.mark.parametrize("extra", FOLDERS)
def test_each_import_is_declared(extra):
    own = {folder for folders in FOLDERS.values() for folder in folders}
    imported = set()
    for _, node in nodes(FOLDERS[extra]):
        names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        names += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
        imported |= {name.partition(".")[0] for name in names} - own - sys.stdlib_module_names
    providers = metadata.packages_distributions()
    needed = {name: set(map(canonicalize_name, providers.get(name, [name]))) for name in imported}
    assert needed
    assert [name for name, packages in needed.items() if not packages & declared(extra).keys()] == []


@pytest.mark.parametrize("extra", ["runtime", *SETTINGS["project"]["optional-dependencies"]])
def test_the_lock_has_what_is_declared(extra):
    versions = locked(extra)
    unmet = [
        name for name, each in declared(extra).items() if name not in versions or versions[name] not in each.specifier
    ]
    assert unmet == [], "run `make lock`"


def test_the_lowest_lock_has_exactly_the_lower_bounds():
    bounds = {
        name: [Version(each.version) for each in wanted.specifier if each.operator == ">="]
        for name, wanted in declared("runtime").items()
    }
    assert bounds == {name: [version] for name, version in locked("lowest").items() if name in bounds}, (
        "run `make lock`"
    )


def test_the_locks_hold_only_versions_and_their_hashes():
    package = r"[\w.-]+==[\w.]+(?: ; [\w '!=<>.*()]+)?(?: \\\n    --hash=sha256:[0-9a-f]{64})+\n"
    lines = {".txt": rf"(?:-r \w+\.txt\n)*(?:{package})+", ".lock": r"(?:[\w.-]+ [\w.]+ \w+ [0-9a-f]{64}\n)+"}
    files = list((ROOT / "requirements").iterdir())
    assert files
    for path in files:
        assert re.fullmatch(rf"# [^/\n]*\n{lines[path.suffix]}", path.read_text()), path


def private_names(text):
    return set(re.findall(r"(?:self\.|def )(_[a-z]\w*)", text))


def source_of(library):
    return "".join(path.read_text() for path in Path(importlib.import_module(library).__file__).parent.glob("*.py"))


def private_uses(library):
    """Those of the product's subclasses of its classes, and those on any object but `self`."""
    found, anywhere = set(), private_names(source_of(library))
    for path, node in nodes(PRODUCT):
        if isinstance(node, ast.Attribute) and node.attr in anywhere:
            found |= set() if ast.unparse(node.value) in ("self", "cls", "super()") else {node.attr}
        elif isinstance(node, ast.ClassDef) and node.bases:
            module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            ancestors = getattr(getattr(module, node.name, None), "__mro__", ())
            theirs = "".join(inspect.getsource(each) for each in ancestors if each.__module__.startswith(f"{library}."))
            used = {getattr(each, field, "") for each in ast.walk(node) for field in ("attr", "name", "id")}
            found |= used & private_names(theirs)
        elif isinstance(node, ast.ImportFrom) and library == "aiohttp" and (node.module or "").startswith("aiohttp."):
            found |= {each.name for each in node.names} - {*aiohttp.__all__, *aiohttp.web.__all__}
    return found


@pytest.mark.parametrize("library", ["h2", "hpack", "h11"])
def test_no_private_name_is_used_of(library):
    assert private_uses(library) == set()


def test_aiohttp_is_held_to_one_minor_release_for_the_private_names_that_we_use():
    """Before the cap is raised, read what the new release does with each of these."""
    assert private_uses("aiohttp") == set(AIOHTTP_PRIVATE)
    source, used = source_of("aiohttp"), {getattr(node, "attr", "") for _, node in nodes(PRODUCT)}
    assert [name for name in AIOHTTP_UNDOCUMENTED if name not in source or name not in used] == []
    version = locked("runtime")["aiohttp"]
    assert f"{version.major}.{version.minor + 1}.0" not in declared("runtime")["aiohttp"].specifier
