"""Python source in a form that ignores comments, docstrings, layout and the interpreter's version."""

import ast
import importlib.util
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


@lru_cache(maxsize=256)
def parse_source(source: str) -> ast.Module:
    """Parse `source` without the body of `if __name__ == "__main__"`, which an import does not run."""
    tree = ast.parse(source)
    tree.body = [
        kept
        for statement in tree.body
        for kept in (statement.orelse if _is_guard(statement) else [statement])  # type: ignore[attr-defined]
    ]
    return tree


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) in _MAIN_GUARDS


def normalize_syntax(node: Any) -> Any:
    """Return a syntax tree as JSON values. Unlike `ast.dump`, the result is equal in Python 3.12 to 3.14."""
    if isinstance(node, list):
        return [normalize_syntax(item) for item in node if not _has_no_effect(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # Some versions pad format specifications with empty strings.
        return ["JoinedStr", [part for part in map(normalize_syntax, node.values) if part != "''"]]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: normalize_syntax(value) for name, value in ast.iter_fields(node)}
    # Newer versions add fields, which are empty in code that older versions can parse.
    return [type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}]


def _has_no_effect(node: Any) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def find_imported_names(tree: ast.AST, package: str | None) -> Iterator[str]:
    """Yield the absolute name of every module that `tree` may import, each after its parent packages.

    `from a import b` yields `a` and `a.b`, although `b` may not be a module. Relative imports start from
    `package`. A call of `import_module` counts if its argument is a string literal.
    """
    for node in ast.walk(tree):
        for name in _get_import_targets(node):
            if package or not name.startswith("."):
                parts = importlib.util.resolve_name(name, package).split(".")
                yield from (".".join(parts[: count + 1]) for count in range(len(parts)))


def _get_import_targets(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            return ["." * level + (f"{module}.{alias.name}" if module else alias.name) for alias in aliases]
        case ast.Call(
            func=ast.Name(id=function) | ast.Attribute(attr=function),
            args=[ast.Constant(value=str(name)), *_],
        ) if function in ("import_module", "__import__"):
            return [name]
    return []


def find_definitions(tree: ast.AST, name: str, first_line: int) -> list[ast.AST]:
    """Return the functions or lambdas of `tree` with a code object's `co_name` and `co_firstlineno`."""
    return _index_definitions(tree).get((name, first_line), [])


@lru_cache(maxsize=256)
def _index_definitions(tree: ast.AST) -> dict[tuple[str, int], list[ast.AST]]:
    index: dict[tuple[str, int], list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            index.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            index.setdefault((node.name, first_line), []).append(node)
    return index
