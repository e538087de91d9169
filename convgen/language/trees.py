"""Syntax trees, cached by their text. Loading the parser would take a tenth of each start."""

from convgen.language.source import Source
from convgen.language.syntax import Statement
from convgen.runtime.cache import cached_if_possible, compiler_fingerprint


def tree_of(source: Source) -> tuple[Statement, ...]:
    def parsed() -> tuple[Source, tuple[Statement, ...]]:
        from convgen.language.parser import parse

        return source, parse(source)

    spanned, tree = cached_if_possible((source.text, compiler_fingerprint()), parsed)
    vars(spanned)["path"] = source.path  # a model's copies in build and run folders share a tree
    return tree
