"""The code against docs/architecture.md."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

HTTP = "aiohttp|fastapi|starlette|httptools|urllib|gateway.api|gateway.proxy"


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("packages", "forbidden", "but_for"),
    [
        ("engines", "gateway|loadtests", ()),
        ("gateway", "loadtests", ("gateway/cli/bench.py",)),
        ("gateway loadtests", "gateway.cli", ("gateway/cli/", "gateway/__main__.py")),
        ("gateway/routing", HTTP, ()),
        ("gateway engines loadtests", "vllm|lmcache|torch", ()),
    ],
)
def test_imports_go_one_way(packages, forbidden, but_for):
    files = [path for package in packages.split() for path in (ROOT / package).rglob("*.py")]
    assert files
    assert [
        (path.name, name)
        for path in files
        if not str(path.relative_to(ROOT)).startswith(but_for)
        for name in imports_of(path)
        if re.match(rf"({forbidden})\b", name)
    ] == []


def test_serving_loads_none_of_the_extras():
    script = "import sys, gateway.cli.serve, gateway.cli.batch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "matplotlib", "safetensors"} & set(loaded)


def test_the_layout_names_every_part_of_the_gateway_and_no_other():
    rows = re.findall(r"(?m)^\| `gateway/(.*?) \|", (ROOT / "docs/architecture.md").read_text())
    named = {name for row in rows for name in re.findall(r"[\w.]+", row)}
    assert named == {path.name for path in (ROOT / "gateway").glob("[!_]*")}
