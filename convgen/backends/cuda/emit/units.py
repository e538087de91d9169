"""Divides a module's functions into translation units, which compile in parallel, and only when a call needs them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from convgen.runtime.cuda.module import Launch, TranslationUnit

_MOST_CHARACTERS = 64_000  # a second or two of NVRTC's time


def translation_units(
    definitions: Mapping[str, Mapping[str, str]], programs: Mapping[str, Sequence[Launch]]
) -> tuple[TranslationUnit, ...]:
    """`definitions` has for each kernel the text of the functions that it calls, and then its own, by their names.

    The division does not depend on the machine, so neither does the machine code.
    """

    def text_of(kernels: Sequence[str]) -> str:
        return "\n".join({name: text for kernel in kernels for name, text in definitions[kernel].items()}.values())

    if len(whole := text_of(list(definitions))) <= _MOST_CHARACTERS:
        return (TranslationUnit(tuple(definitions), whole),)
    launched = {name: {launch.function for launch in launches} for name, launches in programs.items()}
    by_users: defaultdict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for kernel in definitions:
        groups = by_users[tuple(name for name in programs if kernel in launched[name])]
        if not groups or len(text_of([*groups[-1], kernel])) > _MOST_CHARACTERS:
            groups.append([])
        groups[-1].append(kernel)
    units = [TranslationUnit(tuple(group), text_of(group)) for groups in by_users.values() for group in groups]
    return tuple(sorted(units, key=lambda unit: -len(unit.text)))
