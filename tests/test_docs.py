"""The manual: its examples run, each page in a folder like a reader's, and its links lead somewhere.

A `net` or `c` block that starts with a file's name in a comment is saved under that name. A shell line that ends in
`# prints TEXT` must print it.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import soundfile

import convgen
from convgen import cli
from convgen.data.readers.downloads import DOWNLOADS
from convgen.language import parse_model
from tests import command_line
from tests.box_files import write_part
from tests.command_line import noise, save_image
from tests.log_files import log_rows, write_log
from tests.portability.builds import needs

ROOT = Path(__file__).parent.parent
PAGES = {path.stem: path for path in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

# Lines and blocks that hold one of these are left out. Of a convgen command among them, the options are still checked.
NOT_RUN = {
    "pip install": "needs an index; test_packaging.py installs a wheel",
    "-m venv": "the same",
    "pytest": "is this suite",
    "-m benchmarks": "takes minutes",
    "mobilenetv3_small": "needs the hub; test_pretrained.py runs such commands on a cache of its own",
    "-hosts": "needs a cluster",
    "srun": "needs a cluster",
    "@activation": "belongs in convgen's source; test_layers.py runs it",
    'out="run")\nprobabilities': "test_api.py runs it, and checks its results",
    **{f"--data{gap}{name} ": "downloads" for name in DOWNLOADS for gap in " ="},
}
# What a page takes for granted.
EARLIER = {
    "training": [
        "convgen compile models/lenet.net",
        "cp models/resnet20.net .",
        "convgen train resnet20.net --data photos",
    ],
    "onnx": ["convgen train models/lenet.net", "convgen export backbone.safetensors -o resnet18.onnx"],
    "standalone": ["convgen train models/lenet.net"],
    "distributed": ["cp models/signal1d.net resnet20.net"],
}


def shrunk(model):
    """The same layers, but few, narrow and briefly trained, and on the digits that `clone` makes."""
    model = re.sub(r"^let (width|depth) = \d+", r"let \1 = 1", model, flags=re.MULTILINE)
    return re.sub(r"\bdata \w+", 'data "../digits.npz"', re.sub(r"epochs \d+", "epochs 1", model))


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The models, and a little of each kind of data that the pages name."""
    folder = tmp_path_factory.mktemp("clone")
    (folder / "models").mkdir()
    for path in ROOT.glob("models/*.net"):
        (folder / "models" / path.name).write_text(shrunk(path.read_text(encoding="utf-8")), encoding="utf-8")

    x, y = noise(10, 1, 28, 28), np.arange(10)
    np.savez(folder / "digits.npz", x_train=x, y_train=y, x_test=~x, y_test=y)
    np.savez(folder / "sensors.npz", x=noise(12, 3, 200) / 9, y=np.arange(12) % 3)
    np.savetxt(folder / "samples.csv", noise(2, 28 * 28), "%d", delimiter=",")
    np.savetxt(folder / "windows.csv", noise(2, 3 * 200), "%d", delimiter=",")
    for number, pixels in enumerate(noise(30, 3, 20, 24)):
        save_image(folder / "photos" / ("cat", "dog", "frog")[number % 3] / f"{number}.jpg", pixels)
        save_image(folder / "flowers" / ("iris", "rose")[number % 2] / f"{number}.jpg", pixels)
        save_image(folder / f"roads/images/{number % 10}.jpg", pixels)
        save_image(folder / f"roads/masks/{number % 10}.png", pixels.argmax(axis=0).astype(np.uint8))
    write_log(folder / "walks.csv", log_rows(6))
    write_part(folder / "cells", range(10), "images", "labels", "yolo")
    for number, samples in enumerate(noise(12, 900) / 255):
        (word := folder / "words" / ("no", "yes")[number % 2]).mkdir(parents=True, exist_ok=True)
        soundfile.write(word / f"{number}.wav", samples, 8000)
    soundfile.write(folder / "meeting.wav", noise(20000) / 255, 8000)
    for name in ("digit.png", "scans/a.png", "photo.jpg", "new_photos/a.jpg"):
        save_image(folder / name, noise(3, 20, 24))

    (folder / "backbone.net").write_text("input 3x8x8; conv 4 3; relu; global_avgpool; dense 7")
    convgen.compile(folder / "backbone.net").save(folder / "backbone.safetensors")
    return folder


def blocks(page):
    return FENCED.findall(PAGES[page].read_text(encoding="utf-8"))


def is_left_out(text):
    return any(sign in f"{text} " for sign in NOT_RUN)


def run_line(line):
    """convgen and its trainers run in this process, which spares their start."""
    words = shlex.split(line, comments=True)
    if is_left_out(line):
        if words[0] == "convgen":
            cli._parser().parse_args(words[1:])
        return
    if "&&" not in words and (words[0] == "convgen" or (words[0] == "python" and words[1].endswith(".py"))):
        result = command_line.run(*words[1:])
        status, out, err = result.status, result.out, result.err
    else:
        done = subprocess.run(["sh", "-c", line], capture_output=True, text=True, timeout=600)
        status, out, err = done.returncode, done.stdout, done.stderr
    assert status == 0, f"{line}\n{err}"
    if expected := line.partition("# prints ")[2]:
        assert out.strip() == expected


def run_block(kind, text, names):
    if named := kind in ("net", "c") and re.match(r"(?:#|//) (\w+\.(?:net|c))\n", text):
        Path(named[1]).write_text(shrunk(text), encoding="utf-8")
    if kind == "net":
        assert parse_model(text, "example.net").output_shapes
    elif kind == "python" and not is_left_out(text):
        exec(text, names)
    elif kind == "sh":
        for line in text.replace("\\\n", " ").splitlines():
            run_line(line)


@needs("cc", "make")
@pytest.mark.parametrize("page", [page for page in PAGES if {"sh", "python", "net"} & dict(blocks(page)).keys()])
@pytest.mark.sweep(every=5)
def test_the_examples_run(page, clone, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(clone, tmp_path / "a clone é"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CFLAGS", "-O0")  # with so little data, building is what takes the time
    x, y = noise(4, 9, 128), np.arange(4)
    names = {"convgen": convgen, "x": x, "y": y, "xv": x, "yv": y} if page == "distributed" else {}
    for line in EARLIER.get(page, []):
        run_line(line)
    for kind, text in blocks(page):
        run_block(kind, text, names)


def anchors(path):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", PAGES[page].read_text(encoding="utf-8")))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        yield (PAGES[page].parent / file).resolve() if file else PAGES[page], anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = [(path, to) for path, to in links(page) if not path.exists() or (to and to not in anchors(path))]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert {path.resolve() for path in ROOT.glob("docs/*.md")} <= {path for path, _ in links("README")}


def test_the_files_extras_and_benchmarks_that_pages_name_exist():
    manual = "".join(path.read_text(encoding="utf-8") for path in PAGES.values())
    files = re.findall(r"(?<![\w/])(?:convgen|templates|tests|models)/[\w/]+(?:\.\w+)+", manual)
    assert files
    assert [name for name in files if not (ROOT / name).exists()] == []
    assert [name for name in re.findall(r"-m (benchmarks(?:\.\w+)+)", manual) if not find_spec(name)] == []

    declared = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    named = re.findall(r'"\.\[([\w,]+)\]"', manual) + re.findall(r"`(\w+)` extra", manual)
    assert {extra for extras in named for extra in extras.split(",")} - declared.keys() == set()


@pytest.mark.skipif(not (ROOT / ".ci").is_dir(), reason="needs a clone")
def test_the_readmes_test_command_is_the_one_that_ci_runs():
    (command,) = (text.strip() for _, text in blocks("README") if "pytest" in text)
    assert command in (ROOT / ".ci" / "run").read_text(encoding="utf-8")
