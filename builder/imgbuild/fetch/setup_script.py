"""What a setup.py shows without being run: its imports, its fixed arguments, and what the rest depend on."""

import ast
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

_RUN_OTHER_CODE = {"exec", "eval", "__import__", "globals", "locals", "vars"}


class SetupScript:
    def __init__(self, text: bytes) -> None:
        self.is_understood = True
        """Whether it is empty, or has one call of setup()."""
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            # What this Python cannot parse is left to the image's.
            self._tree, self.is_understood = ast.Module([], []), False
        self._nodes = list(ast.walk(self._tree))
        calls = (node for node in self._nodes if isinstance(node, ast.Call))
        self._calls = [it for it in calls if ast.unparse(it.func).rpartition(".")[2] == "setup"]
        self._arguments = {it.arg: it.value for call in self._calls for it in call.keywords}
        """Those that are passed with ** are under None."""
        self.is_understood &= len(self._calls) == bool(self._tree.body)

    @property
    def imports(self) -> set[str]:
        """The packages that it always imports."""
        return {path.partition(".")[0] for node in self._tree.body for _, path in _imported(node)} - {""}

    @property
    def may_import(self) -> set[str]:
        found = {path.partition(".")[0] for node in self._nodes for _, path in _imported(node)}
        return found - self.imports - {""}

    @property
    def gpu_code(self) -> list[str]:
        """What its one CUDA extension is compiled to, such as sm_80, if the script fixes that."""
        constants = (it.value for it in self._nodes if isinstance(it, ast.Constant))
        text = "\n".join(it for it in constants if isinstance(it, str))
        uses = [ast.unparse(it) for it in self._nodes if isinstance(it, ast.Call | ast.Compare)]
        is_told = any(re.match(r"[\w.]*\(?'TORCH_CUDA_ARCH_LIST'", it) for it in uses)
        # A script may declare the same one again for AMD.
        extensions = {it[1] for use in uses if (it := re.match(r"[\w.]*CUDAExtension\(([^,)]*)", use))}
        if is_told or len(extensions) != 1 or re.search(r"(compute|sm)_(?!\d|[a-z]{3})|\B-arch\b", text):
            return []
        listed = " ".join(re.findall(r"arch=compute_\w+,\s*code=(\S+)", text))
        return sorted(set(re.findall(r"(?:sm|compute)_\d+[af]?", listed)))

    def argument(self, name: str, default: Any) -> Any:
        """Return a keyword argument of setup(), or None if it is computed."""
        if name not in self._arguments:
            return default
        value = self._arguments[name]
        try:
            return ast.literal_eval(self._constant(value.id) if isinstance(value, ast.Name) else value)
        except (ValueError, TypeError):
            return None

    @property
    def has_hidden_arguments(self) -> bool:
        return not self.is_understood or None in self._arguments

    def _constant(self, name: str) -> ast.expr:
        """Return the one value that a variable ever has."""
        uses = [node for node in self._nodes if isinstance(node, ast.Name) and node.id == name]
        is_imported = self._modules[name] or any(
            not it.startswith("setuptools.") for it in self._modules["*"]
        )
        match self._writers[name]:
            case [ast.Assign(targets=[ast.Name()], value=value) as node] if node in self._tree.body:
                # Whoever else gets hold of a list could change it.
                if (isinstance(value, ast.Constant) or len(uses) == 2) and not is_imported:
                    return value
        raise ValueError(name)

    def influences(self, arguments: Iterable[str]) -> set[str]:
        """List all from outside the script that these arguments of setup() may depend on, as `sys.platform`.

        Variables are followed by name, whatever the order and the scope, so the list may be too long.
        """
        found: set[str] = set()
        seen: set[ast.AST] = set()
        waiting: list[ast.AST] = [self._arguments[it] for it in (*arguments, None) if it in self._arguments]
        while waiting:
            if (part := waiting.pop()) in seen:
                continue
            seen.add(part)
            waiting += self._conditions(part)
            for node in ast.walk(part):
                if isinstance(node, ast.Name):
                    waiting += self._writers[node.id]
                    found |= {it + self._attributes(node) for it in self._modules[node.id]}
                    found |= {node.id} & _RUN_OTHER_CODE
                elif isinstance(node, ast.Try):
                    # What counts may be only whether the import works.
                    found |= {path for it in ast.walk(node) for _, path in _imported(it)}
        stars = self._modules["*"]
        return found | stars if seen else found

    @cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}

    def _above(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])

    def _conditions(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield what decides whether, and with which values, a node is run."""
        for above in self._above(node):
            match above:
                case ast.If(test=test) | ast.While(test=test) | ast.Match(subject=test) | ast.For(iter=test):
                    yield test
                case ast.Try():
                    yield above
                case ast.FunctionDef(name=name):
                    calls = (it for it in self._nodes if isinstance(it, ast.Call))
                    yield from (it for it in calls if ast.unparse(it.func) == name)

    def _attributes(self, node: ast.AST) -> str:
        above = self._parents[node]
        return f".{above.attr}{self._attributes(above)}" if isinstance(above, ast.Attribute) else ""

    @cached_property
    def _modules(self) -> dict[str, set[str]]:
        """What each imported name stands for."""
        found = defaultdict(set)
        for name, path in (pair for node in self._nodes for pair in _imported(node)):
            found[name].add(name if path.startswith(f"{name}.") else path)
        return found

    @cached_property
    def _writers(self) -> dict[str, list[ast.AST]]:
        """For each name, the parts of the script that may set or change it."""
        found: dict[str, list[ast.AST]] = defaultdict(list)
        functions = {node.name for node in self._nodes if isinstance(node, ast.FunctionDef)}
        for node in self._nodes:
            changed: list[ast.AST] = []
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    found[name].append(node)
                case ast.For(target=target, iter=value) | ast.withitem(value, ast.expr() as target):
                    for name in _roots(target):
                        found[name].append(value)
                case ast.Assign(targets=targets, value=value):
                    # Under a second name, a list may be changed too.
                    for target in targets if isinstance(value, ast.Name) else ():
                        found[ast.unparse(value)].append(target)
                    changed += targets
                case ast.Delete(targets=targets):
                    changed += targets
                case ast.AugAssign(target=target) | ast.AnnAssign(target=target) | ast.NamedExpr(target):
                    changed.append(target)
                case ast.Expr(ast.Call(func=ast.Attribute(value=owner)) as call) if call not in self._calls:
                    changed.append(owner)
                case ast.Call(func=ast.Name(id=name), args=given) if name in functions:
                    changed += given
            for name in {name for it in changed for name in _roots(it) if not self._modules[name]}:
                found[name].append(node)
        return found


def _roots(node: ast.AST) -> Iterator[str]:
    """Yield the variables that a target such as `extras["all"]` or `a, b` belongs to."""
    match node:
        case ast.Name(id=name):
            yield name
        case ast.Attribute(value=inner) | ast.Subscript(value=inner) | ast.Starred(inner) | ast.Call(inner):
            yield from _roots(inner)
        case ast.Tuple(members) | ast.List(members):
            yield from (name for member in members for name in _roots(member))


def _imported(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Yield each name that an import binds, with the path that is imported."""
    if isinstance(node, ast.Import):
        yield from ((it.asname or it.name.partition(".")[0], it.name) for it in node.names)
    elif isinstance(node, ast.ImportFrom):
        start = "." * node.level + (node.module or "")
        yield from ((it.asname or it.name, f"{start}.{it.name}") for it in node.names)
