"""Follows a shell script as far as its text decides, and runs none of it. shfmt parses it."""

import importlib.metadata
import json
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, Protocol

from e2b_dockerfile_utils import ShellLex

from imgbuild.errors import SurroundingsError
from imgbuild.host import process
from imgbuild.spec.credentials import is_credential, is_secret_name

Node = dict[str, Any]

UNKNOWN = "\ue000"
"""Stands in a word for what only a build can tell."""
SECRET = "\ue001"
"""Stands for a credential, and so marks whatever one is expanded into."""
_BREAK = "\ue002"
_DEEPEST = 8
_OUTPUTS = {"uname -m": "x86_64", "arch": "x86_64", "dpkg --print-architecture": "amd64", "uname -s": "Linux"}
_INSTALLS = re.compile(r"\b(pip[\d.]*|uv|poetry|\w*conda|\w*mamba|apt|apt-get)\b.* (install|sync|create)\b")

SHELLS = ("sh", "bash", "dash", "zsh")
CONDAS = ("conda", "mamba", "micromamba")

_RUNNERS = ("uv", "poetry", "pipenv", "pdm", "pixi", *CONDAS)
_WITH_VALUE = re.compile(
    r"-[npPCewu]|--(name|prefix|root-prefix|cwd|python|project|directory|package|env-file|environment|index"
    r"|(no-)?extra|(no-|only-)?group|with(-editable|-requirements)?|cache-dir|link-mode|manifest-path)"
)
_ACTIVATES = re.compile(
    r"(source|\.) (\S*/)?(activate|(conda|mamba)\.sh)\b|(\S*/)?(conda|mamba|micromamba) (de)?activate\b"
)
_ENTRYPOINTS = ("/opt/nvidia/nvidia_entrypoint.sh", "/usr/local/bin/_entrypoint.sh")


def is_known(text: str) -> bool:
    return UNKNOWN not in text and SECRET not in text


class Variables(dict[str, str]):
    """No credential's value gets in or out, nor the default in `${TOKEN:-word}`."""

    def assign(self, name: str, value: str) -> None:
        is_secret = is_credential(name, value) or (not value and is_secret_name(name))
        self[name] = SECRET if is_secret else value

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, SECRET if is_secret_name(name) else default)


class Files(Protocol):
    def exists(self, path: str) -> bool | None: ...

    def text_at(self, path: str) -> str | None: ...

    def relocated(self, word: str) -> str: ...


@dataclass(frozen=True)
class Call:
    """One program with its arguments, expanded."""

    words: list[str]
    assigned: dict[str, str] = field(default_factory=dict)

    @property
    def program(self) -> str:
        return self.words[0].rpartition("/")[2]

    @property
    def operands(self) -> list[str]:
        return [word for word in self.words[1:] if not word.startswith("-")]


@dataclass(frozen=True)
class Command:
    """A call, or several that cannot be taken apart: a pipeline, or an `if` that only a build can decide."""

    text: str
    """As it must be typed in our image."""
    calls: list[Call]
    cwd: str
    variables: Mapping[str, str]
    certain: list[Call] = field(default_factory=list)
    """Those of the calls that run whatever happens."""
    outputs: list[str] = field(default_factory=list)
    sets: list[str] = field(default_factory=list)
    """The variables to which it gives a value that only a build can tell."""
    is_bash: bool = False
    uses_arguments: bool = False
    """Whether it reads `$1` or its kin, which a step would not have."""

    @property
    def used(self) -> list[str]:
        """The variables that its text names."""
        return re.findall(r"\$\{?(\w+)", self.text)

    @property
    def lines(self) -> list[str]:
        return [" ".join(it.words) for it in self.calls]

    @property
    def programs(self) -> set[str]:
        return {it.program for it in self.calls}

    def path(self, word: str) -> str:
        return joined(self.cwd, word)


def joined(folder: str, path: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(folder, path)).lstrip("/")


@cache
def _shfmt() -> str:
    for file in importlib.metadata.files("shfmt-py") or ():
        if file.name == "shfmt":
            return str(file.locate())
    raise SurroundingsError("the package shfmt-py lacks its program", "Install imgbuild again.")


@cache
def _parsed(script: str) -> Node | None:
    result = process.run([_shfmt(), "--to-json", "--language-dialect=bash"], f"{script}\n")
    return None if result.status else dict(json.loads(result.stdout))


def _nodes(node: Any) -> Iterator[Node]:
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _nodes(child)


def _span(node: Node) -> tuple[int, int]:
    return node["Pos"]["Offset"], node["End"]["Offset"]


def _chain(statement: Node, *operators: str) -> list[tuple[str, Node]]:
    """Flatten `a && b || c` or `a | b`: each statement with the operator before it."""
    command = statement.get("Cmd", {})
    if command.get("Op") not in operators or statement.get("Negated") or statement.get("Redirs"):
        return [("", statement)]
    (_, first), *rest = _chain(command["Y"], *operators)
    return [*_chain(command["X"], *operators), (command["Op"], first), *rest]


@dataclass
class Shell:
    files: Files
    variables: Variables
    cwd: str
    is_bash: bool = False
    depth: int = 0
    _functions: dict[str, str] = field(default_factory=dict)
    _source: bytes = b""
    _has_exited: bool = False

    def run(self, script: str) -> Iterator[Command]:
        """Yield the commands that would run. One with no calls and no variables could not be read."""
        if self.depth > _DEEPEST or (tree := _parsed(script)) is None:
            yield Command(script, [], self.cwd, dict(self.variables))
        else:
            self._source = f"{script}\n".encode()
            yield from self._list(tree.get("Stmts", []), is_last=True)

    def rewritten(self, script: str) -> str:
        """Spell a script as it must be typed in our image."""
        tree = _parsed(script)
        self._source = script.encode()
        return self._edited(tree, 0, len(self._source)) if tree else script

    def _child(self, *, is_bash: bool = False) -> "Shell":
        variables = Variables(self.variables)
        return replace(self, variables=variables, is_bash=self.is_bash or is_bash, depth=self.depth + 1)

    def _list(self, statements: list[Node], *, is_last: bool = False) -> Iterator[Command]:
        for statement in statements:
            yield from self._and_or(_chain(statement, "&&", "||"), is_last and statement is statements[-1])

    def _and_or(self, chain: list[tuple[str, Node]], is_last: bool) -> Iterator[Command]:
        """Any command but a test is taken to succeed, since the image was built."""
        status = True
        for index, (operator, statement) in enumerate(chain):
            if self._has_exited or (operator and (operator == "&&") != status):
                continue
            rest, status = chain[index + 1 :], True
            has_fallback = bool(rest) and rest[0][0] == "||"
            if self._is_test(statement):
                is_assertion = is_last and all(it == "&&" for it, _ in rest)
                result = self._test(statement)
                if result is None and rest and not is_assertion:
                    yield self._whole(statement, *(it for _, it in rest))
                    return
                status = result is not False
            elif has_fallback and not re.search(rf"^cd |{_INSTALLS.pattern}", self._text(statement)):
                yield self._whole(statement, rest[0][1])
            else:
                yield from self._statement(statement)

    def _statement(self, statement: Node) -> Iterator[Command]:
        node = statement.get("Cmd", {})
        is_plain = not (statement.get("Redirs") and not _INSTALLS.search(self._text(statement)))
        match node.get("Type"):
            case "CallExpr" if node.get("Args"):
                yield from self._call(statement)
            case "CallExpr" | "DeclClause":
                assigned = self._assigned(node.get("Assigns") or node.get("Args", []))
                if not all(map(is_known, assigned.values())):
                    yield replace(self._whole(statement), sets=list(assigned))
                for name, value in assigned.items():
                    self.variables.assign(name, value)
            case "FuncDecl":
                self._functions[node["Name"]["Value"]] = self._slice(node["Body"])
            case "Block" if is_plain:
                yield from self._list(node.get("Stmts", []))
            case "Subshell" if is_plain:
                yield from self._child()._list(node.get("Stmts", []))
            case "IfClause" | "CaseClause" if is_plain and (branch := self._branch(node)) is not None:
                yield from self._list(branch)
            case "ForClause" if is_plain and (items := self._items(node["Loop"])) is not None:
                for item in items:
                    self.variables[node["Loop"]["Name"]["Value"]] = item
                    yield from self._list(node.get("Do", []))
            case _:
                members = [it.get("Cmd", {}) for _, it in _chain(statement, "|")]
                certain = [self._expanded(it) for it in members if it.get("Type") == "CallExpr"]
                yield replace(self._whole(statement), certain=[it for it in certain if it.words])

    def _call(self, statement: Node) -> Iterator[Command]:
        call = self._expanded(statement["Cmd"])
        if not call.words or call.program in ("set", "shopt", "hash", "true", ":"):
            return
        if call.program == "exit":
            self._has_exited = True
        elif call.program == "unset":
            self.variables = Variables({k: v for k, v in self.variables.items() if k not in call.words})
        elif call.program in ("cd", "pushd", "popd"):
            back = self.variables.get("OLDPWD", self.cwd)
            home = back if call.program == "popd" or "-" in call.words else self.variables.get("HOME")
            self.variables["OLDPWD"] = self.cwd
            self.cwd = joined(self.cwd, next(iter(call.operands), home))
        elif (script := self._script(call, statement)) is not None:
            shell = self._child(is_bash=call.program not in ("sh", "make", *self._functions))
            shell.variables.update(call.assigned)
            arguments = call.operands if call.program in SHELLS else call.words
            shell.variables.update({str(number): it for number, it in enumerate(arguments)})
            yield from shell.run(script)
        else:
            yield replace(self._whole(statement), certain=[call])

    def _script(self, call: Call, statement: Node) -> str | None:
        """Return the text that a call hands to another shell. A file is followed only if it installs."""
        if call.program in self._functions:
            return self._functions[call.program]
        is_shell = call.program in SHELLS
        if is_shell and any(re.fullmatch(r"-\w*c\w*", word) for word in call.words):
            script = next((it for it in call.operands if it != "pipefail"), UNKNOWN)
            return script if is_known(script) else None
        documents = [it["Hdoc"] for it in statement.get("Redirs", ()) if "Hdoc" in it]
        if is_shell and documents:
            return self._slice(documents[0]).rpartition("\n")[0]
        if call.program == "make" and len(call.words) == 2:
            makefile = self.files.text_at(joined(self.cwd, "Makefile")) or ""
            rule = re.search(rf"(?m)^{re.escape(call.words[1])}:[ \t]*(#.*)?\n((\t.*\n?)+)", makefile)
            text = re.sub(r"(?m)^\t[@-]*", "", rule[2]) if rule and "$" not in rule[2] else ""
        elif is_shell or call.program in ("source", ".") or call.program.endswith(".sh"):
            name = call.words[0] if call.program.endswith(".sh") else next(iter(call.operands), "")
            text = self.files.text_at(joined(self.cwd, name)) or ""
        else:
            return None
        return text if _INSTALLS.search(text) else None

    def _branch(self, node: Node) -> list[Node] | None:
        if "Word" in node:
            word = self._word(node["Word"])
            for item in node.get("Items", ()):
                if any(fnmatchcase(word, self._word(it)) for it in item["Patterns"]):
                    return list(item.get("Stmts", [])) if is_known(word) else None
            return [] if is_known(word) else None
        status: bool | None = True
        for operator, test in (it for each in node.get("Cond", ()) for it in _chain(each, "&&", "||")):
            if not operator or (operator == "&&") == status:
                status = self._test(test) if self._is_test(test) else None
            if status is None:
                return None
        return list(node.get("Then", [])) if status else self._branch(node.get("Else", {}))

    def _items(self, loop: Node) -> list[str] | None:
        items = [it for word in loop.get("Items", ()) for it in self._fields(word)]
        return items if "InPos" in loop and all(is_known(it) and "*" not in it for it in items) else None

    def _is_test(self, statement: Node) -> bool:
        node = statement.get("Cmd", {})
        program = self._slice(node["Args"][0]) if node.get("Type") == "CallExpr" and "Args" in node else ""
        return node.get("Type") == "TestClause" or program in ("[", "test", "false")

    def _test(self, statement: Node) -> bool | None:
        node = statement["Cmd"]
        if node["Type"] == "TestClause":
            test = node["X"]
            words = [self._word(test[it]) if "Parts" in test[it] else UNKNOWN for it in "XY" if it in test]
            words.insert(len(words) - 1, test.get("Op", UNKNOWN))
            if words[1:2] in (["="], ["=="]):
                words[1] = "like"
        else:
            words = [it for it in self._expanded(node).words[1:] if it != "]"]
        result = self._holds(words) if all(map(is_known, words)) else None
        return result if result is None else result != bool(statement.get("Negated"))

    def _holds(self, words: list[str]) -> bool | None:
        match words:
            case ["!", *rest]:
                return None if (result := self._holds(rest)) is None else not result
            case [left, "=" | "==" | "!=" | "-eq" | "-ne" as operator, right]:
                return (left == right) != (operator in ("!=", "-ne"))
            case [left, "like", right]:
                return fnmatchcase(left, right)
            case [left, "=~", right] if right.isidentifier():
                return right in left
            case ["-z" | "-n" as operator, word]:
                return bool(word) == (operator == "-n")
            case ["-e" | "-f" | "-d" | "-s", path]:
                return self.files.exists(joined(self.cwd, path))
            case [] | [_]:
                return any(words)
        return None

    def _whole(self, *statements: Node) -> Command:
        inside = list(_nodes(list(statements)))
        calls = [self._expanded(it) for it in inside if it.get("Type") == "CallExpr"]
        redirections = [it for node in inside for it in node.get("Redirs", ())]
        outputs = [self._word(it["Word"]) for it in redirections if it["Op"] in (">", ">>", "&>")]
        text = self._text(*statements)
        return Command(
            text,
            [it for it in calls if it.words],
            self.cwd,
            {**self.variables},
            outputs=[joined(self.cwd, it) for it in outputs if not it.startswith("/dev/")],
            is_bash=self.is_bash or bool(re.search(r"\[\[|\bsource |&>|<\(|<<<", text)),
            uses_arguments=any(
                re.fullmatch(r"\d+|[@*#]", it["Param"]["Value"]) for it in inside if "Param" in it
            ),
        )

    def _text(self, *statements: Node) -> str:
        """A here-document's body follows the line, which may hold further commands."""
        last = statements[-1]
        parts = [*([last["Cmd"]] if "Cmd" in last else []), *(it["Word"] for it in last.get("Redirs", ()))]
        if last.get("Cmd", {}).get("Type") == "BinaryCmd":
            return self._text(*statements, last["Cmd"]["Y"])
        end = max(_span(it)[1] for it in parts)
        lines = [self._edited(list(statements), _span(statements[0])[0], end)]
        lines[0] += " &" if last.get("Background") else ""
        documents = {_span(it): it for it in _nodes(list(statements)) if it.get("Op") in ("<<", "<<-")}
        for (_, stop), it in sorted(documents.items()):
            if "Hdoc" not in it:
                lines.append(self._word(it["Word"]))
            elif stop > end:
                lines.append(self._slice(it["Hdoc"]))
        return "\n".join(lines)

    def _edited(self, node: Any, start: int, end: int) -> str:
        edits = {
            span: text
            for it in _nodes(node)
            if it.get("Type") == "CallExpr"
            for span, text in self._edits(it.get("Args", []))
        }
        pieces = []
        for (first, last), text in sorted(edits.items()):
            if start <= first and last <= end:
                pieces += [self._source[start:first].decode(), text]
                start = last
        return "".join(pieces) + self._source[start:end].decode()

    def _edits(self, arguments: list[Node]) -> Iterator[tuple[tuple[int, int], str]]:
        """Take launchers such as `uv run` out, and name Python's files where our image has them."""
        words = [self._word(it) for it in arguments]
        first, stop, instead = without_launcher(words)
        if first < stop:
            end = _span(arguments[stop])[0] if words[stop:] else _span(arguments[-1])[1]
            yield (_span(arguments[first])[0], end), " ".join([*instead, *([""] if words[stop:] else [])])
        for index, (argument, word) in enumerate(zip(arguments, words, strict=True)):
            start, end = _span(argument)
            is_script = index > 1 and words[0].rpartition("/")[2] in SHELLS and words[index - 1][-1:] == "c"
            if is_script and len(argument["Parts"]) == 1 and self._source[start] in b"'\"":
                yield (start + 1, end - 1), self._child().rewritten(self._slice(argument)[1:-1])
            elif words[0] in ("ln", "cp", "mv", "rm", "echo") and "-packages" not in word:
                continue
            elif is_known(word) and (moved := self.files.relocated(word)) != word:
                yield (start, end), moved if "*" in moved else shlex.quote(moved)

    def _slice(self, node: Node) -> str:
        return self._source[slice(*_span(node))].decode()

    def _expanded(self, node: Node) -> Call:
        words = [it for word in node.get("Args", ()) for it in self._fields(word)]
        first, stop, instead = without_launcher(words)
        words[first:stop] = instead
        assigned = self._assigned(node.get("Assigns", []))
        while words[1:] and re.fullmatch(r"env|time|exec|\w+=.*", words[0]):
            name, sign, value = words.pop(0).partition("=")
            assigned |= {name: value} if sign else {}
        return Call(words, assigned)

    def _assigned(self, assignments: list[Node]) -> dict[str, str]:
        named = (it for it in assignments if not it.get("Naked"))
        return {
            it["Name"]["Value"]: UNKNOWN if "Array" in it else self._word(it.get("Value", {})) for it in named
        }

    def _word(self, word: Node) -> str:
        return "".join(self._part(it) for it in word.get("Parts", ()))

    def _fields(self, word: Node) -> list[str]:
        """Expand a word, and split what a variable outside quotes gives."""
        parts = word["Parts"]
        text = "".join(self._part(it) if it["Type"] == "Lit" else self._split(it) for it in parts)
        is_quoted = any(it["Type"].endswith("Quoted") for it in parts)
        if not is_quoted and (braces := re.fullmatch(r"([^{]*)\{([^{}]*,[^{}]*)\}([^}]*)", text)):
            return [braces[1] + it + braces[3] for it in braces[2].split(",")]
        return [it for it in text.split(_BREAK) if it] or [""] * is_quoted

    def _split(self, part: Node) -> str:
        """Expand what is outside quotes, with a mark wherever a word ends."""
        if (operator := part.get("Exp", {}).get("Op")) in ("+", ":+", "-", ":-"):
            value = self.variables.get(part["Param"]["Value"])
            if (bool(value) if ":" in operator else value is not None) == ("+" in operator):
                return "".join(map(self._split, part["Exp"].get("Word", {}).get("Parts", ())))
        text = self._part(part)
        return text if part["Type"].endswith("Quoted") else re.sub(r"\s+", _BREAK, text)

    def _part(self, part: Node, *, in_quotes: bool = False) -> str:
        value: str = part.get("Value", "")
        match part["Type"]:
            case "Lit" if in_quotes:
                return re.sub(r'\\([\\"$`])', r"\1", value)
            case "Lit":
                value = re.sub(r"^~(?=/|$)", lambda _: self.variables.get("HOME", "~"), value)
                return re.sub(r"\\(.)", r"\1", value)
            case "SglQuoted" if not part.get("Dollar"):
                return value
            case "DblQuoted":
                return "".join(self._part(it, in_quotes=True) for it in part.get("Parts", ()))
            case "ParamExp" if not re.search(r"\$\(|`|^\$\{?[@*?$!#]", text := self._slice(part)):
                variables = Variables(self.variables, PWD=self.cwd)
                try:
                    return ShellLex("\\", env=variables, skip_unset_env=False).process_word(text)
                except ValueError:
                    return UNKNOWN
            case "CmdSubst" if len(part.get("Stmts", ())) == 1:
                inner = part["Stmts"][0].get("Cmd", {})
                if inner.get("Type") == "CallExpr":
                    return self._output(self._expanded(inner).words)
        return UNKNOWN

    def _output(self, words: list[str]) -> str:
        match words:
            case ["pwd"]:
                return self.cwd
            case ["cat", path] if (text := self.files.text_at(joined(self.cwd, path))) is not None:
                return text.rstrip("\n")
            case ["dirname", path] if is_known(path):
                return posixpath.dirname(path) or "."
        return _OUTPUTS.get(" ".join(words), UNKNOWN)


def without_launcher(words: list[str]) -> tuple[int, int, list[str]]:
    """Return the start and the end of the launcher among a command's words, and what takes its place.

    A launcher, such as `uv run`, only leads into an environment. In our image every command is in it.
    """
    if _ACTIVATES.match(" ".join(words)):
        return 0, len(words), ["true"]
    names = [word.rpartition("/")[2] for word in words]
    runners = (at for at, name in enumerate(names) if name in _RUNNERS and words[at + 1 : at + 2] == ["run"])
    if (first := next(runners, None)) is not None:
        stop = first + 2
    elif names[:1] == ["sudo"] or (words and words[0] in _ENTRYPOINTS):
        first, stop = 0, 1
    else:
        return 0, 0, []
    while words[stop:] and words[stop].startswith("-") and words[stop] != "-m":
        stop += 2 if _WITH_VALUE.fullmatch(words[stop]) else 1
    is_for_python = words[stop:] and (words[stop] == "-m" or words[stop].endswith(".py"))
    return first, min(stop, len(words)), ["python"] if is_for_python and names[first] == "uv" else []
