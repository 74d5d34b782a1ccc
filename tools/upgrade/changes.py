"""The differences between two snapshots, each with the lines of ours that it touches."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tools.upgrade.headers import Declaration
from tools.upgrade.snapshot import FORMATS, Snapshot
from tools.upgrade.uses import Site, Uses


@dataclass(frozen=True)
class Change:
    name: str
    what: str
    before: str | None
    after: str | None
    sites: set[Site]
    silent: bool
    """Whether the compiler might let it through."""

    def __str__(self) -> str:
        return f"{self.name}: {self.what} ({self.before or 'nothing'} -> {self.after or 'nothing'})"


def compare(old: Snapshot, new: Snapshot, uses: Uses) -> list[Change]:
    sites = uses.sites(new.declarations) | uses.sites(old.declarations)
    changes: list[Change] = []
    for key in sorted(old.declarations.keys() | new.declarations.keys()):
        before, after, users = old.declarations.get(key), new.declarations.get(key), sites.get(key, set())
        if not (isinstance(before, dict) and isinstance(after, dict)):
            changes += [_whole(key, before, after, users, uses)] if before != after else []
        elif key.startswith("enum "):
            changes += _constants(before, after, users, uses)
        else:
            defaults = (old.defaults or {}).get(key, {}), (new.defaults or {}).get(key, {})
            changes += _fields(key.split()[1], before, after, *defaults, users, uses)
    return changes


def _whole(
    key: str, before: Declaration | None, after: Declaration | None, sites: set[Site], uses: Uses
) -> Change:
    kind, name = key.split()
    breaks = after is None  # C++ converts between most of C's types, so few other changes are sure to.
    if before is None or after is None:
        what = f"{kind} {'added' if before is None else 'removed'}"
    elif after == f"{before} [[deprecated]]":
        what = "deprecated"
    elif kind == "function":
        old, new = _parameters(str(before)), _parameters(str(after))
        notes = [f"lost {each}" for each in old if each not in new]
        notes += [f"gained {each}" for each in new if each not in old]
        notes += ["parameters reordered"] if _reordered(old, new) else []
        what = f"signature changed: {', '.join(notes) or 'types'}"
        breaks = len(old) != len(new) and "=" not in str(after)  # A default argument fills the gap.
    else:
        meanings = (meaning for pattern, meaning in FORMATS.items() if re.fullmatch(pattern, key))
        what = next(meanings, f"{kind} changed")
    return Change(name, what, _brief(before), _brief(after), sites, not (breaks and uses.is_checked(name)))


def _parameters(signature: str) -> list[str]:
    return re.findall(r"(\w+)(?:\[\w*\])?[,)]", re.sub(r"\(void\)| = [^,)]*", "", signature))


def _constants(
    before: dict[str, str], after: dict[str, str], sites: set[Site], uses: Uses
) -> Iterator[Change]:
    for name in before | after:
        old, new, named = before.get(name), after.get(name), uses.of_constant(name)
        if old != new:
            what = "constant added" if old is None else "constant removed" if new is None else "value changed"
            yield Change(name, what, old, new, named or sites, silent=not (new is None and named))


def _fields(
    struct: str,
    before: dict[str, str],
    after: dict[str, str],
    old_defaults: dict[str, str],
    new_defaults: dict[str, str],
    sites: set[Site],
    uses: Uses,
) -> Iterator[Change]:
    for field in before | after:
        old, new = before.get(field), after.get(field)
        old_default, new_default = old_defaults.get(field), new_defaults.get(field)
        if old != new:
            what = "field added" if old is None else "field removed" if new is None else "type changed"
        elif old_default and new_default and old_default != new_default:
            what = "default changed"
        else:
            continue
        named = uses.of_field(field, sites)
        yield Change(
            f"{struct}.{field}",
            what if named else f"{what}, and we never name it",
            f"{old} = {old_default}" if old_default else old,
            f"{new} = {new_default}" if new_default else new,
            named or sites,
            silent=not (new is None and named),
        )
    if _reordered(list(before), list(after)):
        yield Change(struct, "fields reordered", _brief(before), _brief(after), sites, silent=True)


def _reordered(before: list[str], after: list[str]) -> bool:
    return [name for name in before if name in after] != [name for name in after if name in before]


def _brief(declaration: Declaration | None) -> str | None:
    return f"{{ {', '.join(declaration)} }}" if isinstance(declaration, dict) else declaration
