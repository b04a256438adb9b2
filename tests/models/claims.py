"""Which examples and samples each test says that it runs. conftest.py fails a test that then does not."""

import ast
from functools import cache

_ARGUMENTS = {"example": 2, "sample": 1}


@cache
def claims_in(path):
    """For each test of a file, the calls of `example` and `sample` in it, its fixtures and its helpers."""
    functions = {
        each.name: each for each in ast.parse(path.read_bytes()).body if isinstance(each, ast.FunctionDef)
    }

    def claims_of(name, seen):
        for node in ast.walk(functions[name]):
            if isinstance(node, ast.Call) and (count := _ARGUMENTS.get(getattr(node.func, "id", None))):
                yield tuple(map(ast.literal_eval, node.args[:count]))
            used = getattr(node, "id", None) or getattr(node, "arg", None)
            if used in functions and used not in seen:
                seen.add(used)
                yield from claims_of(used, seen)

    return {name: set(claims_of(name, {name})) for name in functions if name.startswith("test_")}
