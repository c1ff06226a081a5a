"""The code against docs/architecture.md."""

import ast
import re
import subprocess
import sys
from functools import cache
from importlib.util import resolve_name

import pytest

from tests.support.processes import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
PLUGIN = "engines/cache/plugin/"
HTTP = "aiohttp|fastapi|starlette|httptools|urllib|httpx2"


def sources(*packages):
    files = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    assert files
    return files


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@cache
def imports_of(path):
    """Every full name that a file imports, also inside a function or only for type checking."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            # The engines import the plugin under another name than the tests do.
            assert not node.level or PLUGIN in str(path), f"{path} has a relative import"
            origin = resolve_name("." * node.level + (node.module or ""), module_of(path.parent))
            names += (f"{origin}.{alias.name}" for alias in node.names)
    return names


def circles(graph):
    """Each group of modules in which every one leads, through its imports, to all the others."""
    reached = {}
    for start in graph:
        reached[start], frontier = set(), graph[start]
        while frontier:
            reached[start] |= frontier
            frontier = set().union(*(graph[module] for module in frontier)) - reached[start]
    groups = {
        tuple(sorted(other for other in reached[start] if start in reached[other]))
        for start in graph
    }
    return sorted(group for group in groups if len(group) > 1)


def layers(package):
    """The manual's map of a package, from the bottom up, with the names on each level."""
    cells = re.findall(rf"(?m)^\| (`{package}/.*?) \|", PAGE)
    return [re.findall(r"(\w+)(?:\.py|/)`", cell) for cell in reversed(cells)]


@pytest.mark.parametrize("package", ["gateway", "engines"])
def test_the_map_names_every_part_and_no_other(package):
    named = [name for layer in layers(package) for name in layer]
    assert sorted(named) == sorted(path.stem for path in (ROOT / package).glob("[!_]*"))


def test_the_files_and_classes_that_the_page_names_exist():
    files = sources("gateway", "engines")
    named = set(re.findall(r"`([\w/]+\.py)`", PAGE))
    assert [name for name in named if not any(path.match(name) for path in files)] == []
    members = {}
    for path in files:
        for name, body in re.findall(r"(?ms)^class (\w+)(.*?)(?=^\w|\Z)", path.read_text()):
            members.setdefault(name, {""}).update(re.findall(r"def (\w+)", body))
    classes = re.findall(r"`([A-Z][a-z]\w+)\.?(\w*)`", PAGE)
    assert named
    assert classes
    assert [(name, member) for name, member in classes if member not in members.get(name, ())] == []


@pytest.mark.parametrize("package", ["gateway", "engines"])
def test_no_folder_imports_one_above_it(package):
    level = {name: number for number, layer in enumerate(layers(package)) for name in layer}
    upward = []
    for path in sources(package):
        part = path.relative_to(ROOT / package).parts[0].removesuffix(".py")
        for name in imports_of(path):
            top, _, rest = name.partition(".")
            imported = rest.partition(".")[0]
            if top == package and part != "__main__" and level.get(imported, -1) > level[part]:
                upward.append((str(path.relative_to(ROOT)), name))
    assert upward == []


def test_no_files_import_each_other_in_a_circle():
    files = {module_of(path): path for path in sources("gateway", "engines")}
    graph = {}
    for module, path in files.items():
        # A name is either a module itself, or is defined in the module before its last dot.
        imported = {name if name in files else name.rpartition(".")[0] for name in imports_of(path)}
        graph[module] = imported & files.keys()
    assert circles(graph) == []


def test_a_circle_is_told_from_what_only_leads_to_one():
    assert circles({"a": {"b"}, "b": {"c"}, "c": {"b", "d"}, "d": set()}) == [("b", "c")]


@pytest.mark.parametrize(
    ("packages", "forbidden", "but_for"),
    [
        ("engines", "gateway|loadtests", ()),
        ("gateway", "loadtests", ("gateway/cli/bench.py",)),
        ("loadtests", "gateway.cli", ()),
        ("gateway engines", "uvicorn", ("gateway/http/", PLUGIN)),
        ("gateway/scheduler", HTTP, ()),
        ("gateway/scheduler", "engines.lifecycle.worker", ("gateway/scheduler/router.py",)),
        ("gateway engines loadtests", "vllm|lmcache|torch", (PLUGIN,)),
        ("gateway engines", "engines.cache.plugin", (PLUGIN,)),
        (PLUGIN, r"gateway|engines(?!\.cache\.plugin)", ()),
    ],
)
def test_imports_go_one_way(packages, forbidden, but_for):
    assert [
        (path.name, name)
        for path in sources(*packages.split())
        if not str(path.relative_to(ROOT)).startswith(but_for)
        for name in imports_of(path)
        if re.match(rf"({forbidden})\b", name)
    ] == []


@pytest.mark.parametrize(
    ("write", "owner"),
    [
        (r"worker\.(status = |enter\b)|\._enter\(", "engines/lifecycle/"),
        (r"\.set_desired\(|worker\.desired = ", "engines/lifecycle/orders.py"),
        (r"\b_?workers\.(add|remove)\(", "gateway/fleet/roster.py engines/lifecycle/pool.py"),
        (
            r"lifecycle\.orders import",
            "engines/lifecycle/controller.py engines/lifecycle/step_",
        ),
        (r"leases\.(add|remove|discard)\(", "engines/lifecycle/activity.py"),
        (r"activity\.note_(start|end)\(", "gateway/scheduler/leases.py"),
        (
            r"os\.environ(\[.*\] = |\.(pop|update|setdefault))|del os\.environ",
            "gateway/config/environment.py",
        ),
    ],
)
def test_each_piece_of_state_has_one_writer(write, owner):
    files = [path for path in sources("gateway", "engines") if re.search(write, path.read_text())]
    writers = [str(path.relative_to(ROOT)) for path in files]
    assert writers
    assert [name for name in writers if not name.startswith(tuple(owner.split()))] == []


def test_no_pipe_is_given_to_uvloop_which_would_close_it_twice():
    texts = {path.name: path.read_text() for path in sources("gateway", "engines")}
    assert [name for name in texts if re.search(r"connect_(read|write)_pipe", texts[name])] == []


def test_every_asynchronous_call_has_the_mended_transport():
    plain = re.compile(r"AsyncHTTPTransport|AsyncClient\((?!\s*transport=Transport)")
    users = [path.name for path in sources("gateway", "engines") if plain.search(path.read_text())]
    assert users == ["transport.py"]


def test_serving_loads_none_of_the_extras():
    script = "import sys, gateway.cli.serve, gateway.cli.batch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    extras = {"numpy", "matplotlib", "safetensors", "opentelemetry.sdk", "torch", "vllm"}
    assert not extras & set(loaded)
