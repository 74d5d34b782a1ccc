"""Finds which of llama.cpp's declarations our C++ depends on, and where."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tools.upgrade.headers import TAGS, Declarations

_LITERAL_OR_COMMENT = re.compile(
    r"""R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|//[^\n]*|/\*.*?\*/""", re.DOTALL
)
_INCLUDE = re.compile(r'#\s*include\s*[<"]((?:llama|ggml|gguf|mtmd)[\w-]*(?<!-cpp)\.h)[>"]')
_REFERENCE = re.compile(
    rf"(?P<member>\.|->)?(?P<tag>\b(?:{'|'.join(TAGS)})\s+)?\b(?P<name>[A-Za-z_]\w*)"
    r'(?:(?P<pointer>\s*\*)|(?P<quoted>"))?'
)


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Uses:
    """Every name in csrc, outside comments."""

    def __init__(self, root: Path) -> None:
        self.headers: set[str] = set()
        self._names: defaultdict[tuple[str, bool], set[Site]] = defaultdict(set)
        self._compiled: set[str] = set()
        self._members: defaultdict[str, set[Site]] = defaultdict(set)
        for path in root.glob("csrc/**/*.[ch]*"):
            source = path.read_text(encoding="utf-8")
            self.headers.update(_INCLUDE.findall(source))
            for number, line in enumerate(_LITERAL_OR_COMMENT.sub(_blanked, source).split("\n"), 1):
                site = Site(path.relative_to(root).as_posix(), number)
                for match in _REFERENCE.finditer(line):
                    if match["member"]:
                        self._members[match["name"]].add(site)
                    else:
                        self._names[match["name"], bool(match["tag"])].add(site)
                        if not match["quoted"]:
                            self._compiled.add(match["name"])

    def sites(self, declarations: Declarations) -> dict[str, set[Site]]:
        """Those that we name, and the types that they are made of, which get their users' sites.

        A struct behind a pointer counts only when a function that we name takes or returns it. Otherwise
        one callback that we never set would bring in all of ggml.
        """
        index = _Index(declarations)
        named: defaultdict[str, set[Site]] = defaultdict(set)
        for (name, tagged), sites in self._names.items():
            if key := index.resolve(name, tagged):
                named[key] |= sites
        found = dict(named)
        for key, sites in named.items():
            reached = list(index.parts(key, through_pointers=not key.startswith("struct ")))
            for part in reached:
                reached += [more for more in index.parts(part, through_pointers=False) if more not in reached]
                if part not in named:
                    found[part] = found.get(part, set()) | sites
        return found

    def is_checked(self, name: str) -> bool:
        """Whether the compiler sees us use it. It does not see a function that is looked up by name."""
        return name in self._compiled

    def of_constant(self, name: str) -> set[Site]:
        return self._names.get((name, False), set())

    def of_field(self, name: str, struct_sites: set[Site]) -> set[Site]:
        """Without types to go by, these are the members of that name in the files that use the struct."""
        files = {Path(site.file).with_suffix("") for site in struct_sites}
        return {site for site in self._members.get(name, ()) if Path(site.file).with_suffix("") in files}


class _Index:
    def __init__(self, declarations: Declarations) -> None:
        self._declarations = declarations
        self._enums = {
            constant: key
            for key, members in declarations.items()
            if key.startswith("enum ")
            for constant in members
        }

    def resolve(self, name: str, tagged: bool) -> str | None:
        """As in C++, a function hides a type of its name, unless `enum` or `struct` comes first."""
        kinds = TAGS if tagged else ("macro", "function", "constant", "typedef", *TAGS)
        keys = (f"{kind} {name}" for kind in kinds)
        return next((key for key in keys if key in self._declarations), self._enums.get(name))

    def parts(self, key: str, *, through_pointers: bool) -> Iterator[str]:
        declaration = self._declarations[key]
        text = declaration if isinstance(declaration, str) else ";".join(declaration.values())
        for match in _REFERENCE.finditer(text):
            part = self.resolve(match["name"], bool(match["tag"]))
            # A parameter or a field may have a function's name.
            if not part or part.startswith("function "):
                continue
            if through_pointers or not (match["pointer"] and part.startswith("struct ")):
                yield part


def _blanked(match: re.Match[str]) -> str:
    """A string that is one name stays: that is how a function is looked up in a backend."""
    return match[0] if re.fullmatch(r'"\w+"', match[0]) else " " + "\n" * match[0].count("\n")
