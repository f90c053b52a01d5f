"""Short hashes of values and of source code. They identify cache entries and runs, and detect stale ones."""

import ast
import hashlib
import json
import sys
from functools import cache
from importlib.metadata import packages_distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path

_PACKAGE = "cowa_plugin"
_SALT = "0.1.0"  # Must not change: the hashes in users' `job.json` files depend on it.
# These affect no weight and no score. The empty name is the package's `__init__`, which has the version.
_UNHASHED_PACKAGES = {
    "",
    *"cache cli errors files fingerprints limits progress records registry report".split(),  # noqa: SIM905
}
_get_distributions = cache(packages_distributions)


def compute_hash(*values: object) -> str:
    """Return a hash of JSON-serializable `values`, as 20 hexadecimal digits."""
    return hashlib.sha256(json.dumps([_SALT, values], sort_keys=True).encode()).hexdigest()[:20]


@cache
def compute_code_fingerprint(*modules: str) -> str:
    """Return a hash of `modules` and their transitive imports from this package or their distribution.

    Comments, docstrings, formatting and third-party libraries do not affect it.
    """
    code_by_module: dict[str, str] = {}
    pending = [module for module in modules if _find_source_file(module)]
    while pending:
        module = pending.pop()
        if module not in code_by_module:
            code_by_module[module], imports = _parse_module(module)
            pending += [name for name in imports if _should_hash(name, module) and _find_source_file(name)]
    return compute_hash(sorted(code_by_module.values()))


def _should_hash(module: str, importer: str) -> bool:
    """Return whether `module` is a hashed part of this package, or in the distribution of `importer`."""
    package, subpackage, *_ = f"{module}.".split(".")
    importer_package = importer.partition(".")[0]
    if _PACKAGE in (package, importer_package):
        return package == _PACKAGE and subpackage not in _UNHASHED_PACKAGES
    if package in sys.stdlib_module_names:
        return False
    distributions = _get_distributions()
    return distributions.get(package) in (None, distributions.get(importer_package))


@cache
def _find_source_file(module: str) -> Path | None:
    """Locate `module` without importing it. Code entered in an interpreter has no file."""
    package, *parts = module.split(".")
    if loaded_module := sys.modules.get(module):
        candidates = [Path(getattr(loaded_module, "__file__", None) or "")]
    elif parts:
        roots = getattr(sys.modules.get(package), "__path__", ())
        suffixes = (".py", "/__init__.py")
        candidates = [Path(root, "/".join(parts) + suffix) for root in roots for suffix in suffixes]
    else:
        candidates = [Path(getattr(find_spec(package), "origin", None) or "")]
    return next((path for path in candidates if path.suffix == ".py" and path.is_file()), None)


@cache
def _parse_module(module: str) -> tuple[str, list[str]]:
    """Return the code of `module` without comments and docstrings, and the modules that it imports."""
    path = _find_source_file(module)
    assert path
    tree = ast.parse(path.read_bytes())
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    imports: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            children = (f"{parent}.{alias.name}" for alias in node.names)
            imports += [child if _find_source_file(child) else parent for child in children]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return ast.unparse(tree), imports


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
