"""Takes out of generated text what nothing uses, so that templates can declare freely and readers meet no dead code."""

import re

_COMMENT = re.compile(r"//.*|/\*.*?\*/")
_WORD = re.compile(r"(?<![\w.])(?<!::)(?<!->)[A-Za-z_]\w*")  # but no member
_LOCAL = re.compile(r"( *)(?:constexpr \w+|const \w+|using) (\w+) = (?!.*, \w+ = ).*;")
# At the top level: comments, any template parameters, and then up to a line that has no indent.
_DEFINITION = re.compile(
    r"^(?://.*\n)*(?:template .*\n(?: .*\n)*)?(?P<head>[a-zA-Z].*\n)(?:[ #].*\n|\n(?= ))*(?:\}.*\n)?", re.MULTILINE
)
_NAME = re.compile(r"(?:struct (?:alignas\(.*\) )?|using |constexpr \w+ |SCALAR_FUNCTION .*?(?=\w+\())(\w+)(<.*>)?")
_EMPTIED = re.compile(r"#ifdef \w+\s+#endif\n"), re.compile(r"// ----.*\s+(?=// ----|\Z)"), re.compile(r"(?<=\n\n)\n+")


def words(text: str) -> set[str]:
    return set(_WORD.findall(_COMMENT.sub("", text)))


def without_dead_locals(body: str) -> str:
    """Drops each one-line constant or alias that the rest of its scope does not name."""
    kept: list[str] = []
    used: dict[int, set[str]] = {}  # by what follows, for each indent of the scopes around this line
    for line in reversed(body.splitlines()):
        local = _LOCAL.fullmatch(line)
        if local and local[2] not in used.get(len(local[1]), ()):
            continue
        kept.append(line)
        if line.strip() and not line.lstrip().startswith("#"):
            indent = len(line) - len(line.lstrip())
            inner = [used.pop(depth) for depth in list(used) if depth > indent]
            used.setdefault(indent, set()).update(*inner)
            used[indent] = (used[indent] | words(line)) - {local[2] if local else ""}
    return "\n".join(reversed(kept))


def without_dead_definitions(header: str, code: str) -> str:
    """What `code` needs of a header, in which all is defined before it is used."""
    definitions = list(_DEFINITION.finditer(header))
    names = {found[1] for definition in definitions if (found := _NAME.match(definition["head"]))}
    used = words(code)
    for definition in reversed(definitions):
        if found := _NAME.match(definition["head"]):  # a specialisation also needs what it is for
            is_needed = {found[1], *names & words(found[2] or "")} <= used
        else:  # an enum
            is_needed = bool(words(definition["head"]) & used - {"enum"})
        if is_needed:
            used |= words(definition[0])
        else:
            header = header[: definition.start()] + header[definition.end() :]
    for pattern in _EMPTIED:
        header = pattern.sub("", header)
    return header.rstrip() + "\n"
