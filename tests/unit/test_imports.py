"""Imports run down the layers, with no circle. Lazy imports and those for type checking count too."""

import ast
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = [
    "__main__",
    "cli",
    "server",
    "engine",
    "loading",
    "api",
    "custom_ops",
    "runtime",
    "cache",
    "lowering",
    "config read_errors",
    "transformations",
    "cl_kernels.library cl_kernels.targets",
    "cl_kernels.selection",
    "cl_kernels.tuning",
    "cl_kernels.checks",
    "cl_kernels.experts",
    "cl_kernels.attention cl_kernels.linear cl_kernels.recurrent cl_kernels.sampling",
    "cl_kernels",  # device/, launch.py and their helpers
    "",  # the errors, and the description of a weight
]
NEVER = {
    "cl_kernels": ["openvino", "pagedcl.transformations"],
    "transformations": ["pyopencl", "pagedcl.cl_kernels"],
    "cache": ["openvino", "pyopencl", "pagedcl.cl_kernels"],
    "loading": ["pyopencl", "pagedcl.cl_kernels", "pagedcl.runtime", "pagedcl.api"],
}


def read_imports():
    """What each of our modules imports."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    paths = {
        ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(
            ".__init__"
        ): path
        for package, folder in settings["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imports[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                imports[module] |= {name if name in paths else node.module for name in names}
    return imports


IMPORTS = read_imports()


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")


def layer_of(module):
    """Its depth, and the package that puts it there."""
    packages = {
        f"pagedcl.{name}".rstrip("."): depth
        for depth, layer in enumerate(LAYERS)
        for name in layer.split(" ")
    }
    package = max((each for each in packages if is_within(module, each)), key=len)
    return packages[package], package


def reached_from(module):
    found, unread = set(), [module]
    while unread:
        new = IMPORTS.get(unread.pop(), set()) - found
        found |= new
        unread += new
    return found


def test_there_is_no_circle():
    TopologicalSorter(IMPORTS).prepare()  # its error lists the circle


def test_imports_run_down_the_layers():
    upwards = [
        (module, imported)
        for module in IMPORTS
        for imported in IMPORTS[module] & IMPORTS.keys()
        if layer_of(imported) != layer_of(module) and layer_of(imported)[0] <= layer_of(module)[0]
    ]
    assert upwards == []


@pytest.mark.parametrize("layer", NEVER)
def test_what_a_layer_never_needs(layer):
    modules = [module for module in IMPORTS if is_within(module, f"pagedcl.{layer}")]
    reached = set().union(*map(reached_from, modules))
    assert modules
    assert [each for each in reached if any(is_within(each, banned) for banned in NEVER[layer])] == []
