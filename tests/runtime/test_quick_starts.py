"""What makes a start quick: cached syntax trees and templates, and builds in the background."""

import subprocess
import sys
import threading
from contextlib import closing

import pytest

import convgen
from convgen.backends.common import templates
from convgen.backends.cpu.toolchain import Toolchain
from convgen.language import limits, parse_model
from convgen.runtime.parallel_build import BackgroundBuilds
from tests.command_line import run
from tests.toys import LINEAR, write_model


def test_a_model_that_was_read_before_needs_no_parser():
    parse_model(LINEAR, "first.net")
    code = f"import sys, convgen.language as l; l.parse_model({LINEAR!r}, 'copy.net'); print('lark' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_an_error_in_a_cached_tree_names_the_file_at_hand():
    for name in ("first.net", "copy.net"):
        with pytest.raises(convgen.Error, match=f"^{name}:1:10: "):
            parse_model("input 4; dnse 2", name)


def test_the_deepest_tree_is_cached():
    depth, total = limits.NESTING - 2, " + ".join(["1"] * limits.OPERATORS)
    text = f"input 4; {'repeat 1 { ' * depth}dense ({total}){' }' * depth}"
    assert [parse_model(text, "deep.net").output_shape for _ in range(2)] == [(limits.OPERATORS,)] * 2


def test_reading_and_rendering_need_no_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path / "file"))
    assert parse_model("input 4; dense 3", "a.net").output_shape == (3,)
    assert templates.environment().from_string("{{ 1 + x }}").render(x=2) == "3"


def test_a_cached_template_keeps_its_escaping():
    plain = templates.environment()
    rendered = [each.from_string("{{ x }}").render(x="<") for each in (plain, plain.overlay(autoescape=True))]
    assert rendered == ["<", "&lt;"]


def test_compile_builds_each_library_once_in_the_background(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path / "cache"))
    threads, compile_library = [], Toolchain._compile

    def recorded(*arguments):
        threads.append(threading.current_thread())
        compile_library(*arguments)

    monkeypatch.setattr(Toolchain, "_compile", recorded)
    assert run("compile", str(write_model(tmp_path, "input 2; dense 1")), "--target=cpu").status == 0
    assert len(threads) == 2
    assert threading.current_thread() not in threads


def test_background_builds_that_are_not_needed_are_given_up():
    begun, may_end, built = threading.Event(), threading.Event(), []

    def build(source, compile_all):
        begun.set()
        may_end.wait()
        compile_all(built.append, [source])

    with closing(BackgroundBuilds()) as background:
        background.start("training", build)
        background.start("inference", build)
        begun.wait()
        background.wait_for("another")
        may_end.set()
    assert not built
