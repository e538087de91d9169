"""A small detector, from files to predictions and exports."""

import json
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import convgen
from convgen.data.boxes import as_boxes
from convgen.data.split import Split
from convgen.detection.decoding import FOUND
from convgen.detection.matching import matched
from convgen.detection.precision import AveragePrecision
from tests.box_files import NAMES, save_turned, scene, voc_text, write, write_part
from tests.command_line import as_json, load_image, refusal, run, save_image, succeed, trained
from tests.distributed.test_ranks import ending_of, launch, needs_mpi
from tests.portability.builds import needs

MODEL = """\
let classes = auto(1)
input 3x48x48
conv 16 4 stride=4; relu; conv 16 5 pad=2; relu
detect classes
train { data "set"; batch 8; epochs 14; optimizer adam lr=0.01; schedule cosine; augment flip both }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    write_part(folder / "set", range(120), "train", "train", "voc")
    write_part(folder / "set", range(120, 140), "val", "val", "voc")
    write_part(folder / "test", range(140, 170), "images", "boxes.json", "coco")
    trained(folder, MODEL)
    return folder


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_it_learns_and_evaluate_repeats_the_log(folder):
    last, scores = logged(folder / "run")[-1], as_json("evaluate", folder / "run")
    assert last["val_map50"] > 0.9 and 0.5 < last["val_map"] < last["val_map50"]
    in_python = convgen.load(folder / "run", target="cpu", threads=1).evaluate(folder / "set")
    for name in ("map50", "map", "loss"):
        assert scores[name] == pytest.approx(last[f"val_{name}"], abs=1e-5) == in_python[name]
    assert [each["name"] for each in scores["classes"]] == [*NAMES]


@pytest.mark.parametrize("resize", ["pad", "crop", "stretch"])
def test_map_equals_that_of_pycocotools_on_the_predictions(resize, folder, tmp_path):
    content = json.loads((folder / "test/boxes.json").read_text()) | {"info": {}}
    for each in content["annotations"][::7]:
        each["iscrowd"] = 1
    (file := tmp_path / "boxes.json").write_text(json.dumps(content))
    options = "--resize", resize, "--iou", "0.6"
    records = as_json("predict", folder / "run", folder / "test/images", "--conf", "0.001", *options)
    results = [
        {"image_id": 7 * at, "category_id": 3 + 5 * NAMES.index(box["class"]), "score": box["score"]}
        | {"bbox": [*box["box"][:2], *np.subtract(box["box"][2:], box["box"][:2])]}
        for at, record in enumerate(records)
        for box in record["boxes"]
    ]
    truth = COCO(file)
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    for step in (scoring.evaluate, scoring.accumulate, scoring.summarize):
        step()
    scores = as_json("evaluate", folder / "run", "--data", f"images={folder}/test/images targets={file}", *options)
    assert [scores["map"], scores["map50"]] == pytest.approx(scoring.stats[:2], abs=1e-9)
    assert scores["map50"] > (0.8 if resize == "pad" else 0)


def test_a_difficult_object_excuses_one_box_and_a_crowd_any(folder):
    found = np.array([((0, 0, 9, 9), 0.9, 0), ((0, 0, 9, 8), 0.8, 0), ((20, 20, 30, 30), 0.7, 0)], FOUND)
    for flag, wanted in ((1, 0.5), (2, 1)):
        targets = as_boxes([[[0, 0, 0, 9, 9, flag], [0, 20, 20, 30, 30, 0]]], "")
        precision = AveragePrecision(convgen.load(folder / "run").definition.detector, Split(targets, targets, ""))
        precision.found = {0: found}
        assert precision.means() == pytest.approx({"map50": wanted, "map": wanted})
    hits, extra, missed = matched(np.array([[0, 0, 0, 9, 9, 0], [1, 20, 20, 30, 30, 0]]), found)
    assert (len(hits), len(extra), missed[:, 0].tolist()) == (1, 2, [1])


def assert_finds(record, boxes, zoom=1):
    found = sorted(record["boxes"], key=lambda box: box["box"][0])
    assert [box["class"] for box in found] == [NAMES[box[0]] for box in boxes]
    np.testing.assert_allclose([box["box"] for box in found], np.array(boxes)[:, 1:] * zoom, atol=4 * zoom)


def test_boxes_are_in_the_pixels_that_a_viewer_shows_and_are_drawn(folder, tmp_path):
    pixels, boxes = scene(142)
    large = pixels.repeat(5, axis=1).repeat(5, axis=2)
    save_turned(tmp_path / "new/turned.png", large, 6)
    save_image(tmp_path / "new/empty.png", scene(140)[0])
    empty, turned = as_json("predict", folder / "run", tmp_path / "new", "-o", tmp_path / "drawn")
    assert empty["boxes"] == [] and (turned["width"], turned["height"]) == (480, 240)
    assert_finds(turned, boxes, zoom=5)
    is_drawn = (load_image(turned.pop("output")) != large).any(axis=0)
    left, top, _, bottom = map(int, turned["boxes"][0]["box"])
    assert is_drawn[top + 16 : bottom, left].all() and is_drawn.mean() < 0.1
    model = convgen.load(folder / "run", target="cpu", threads=1)
    assert model.detect(tmp_path / "new")[1] == turned
    with Image.open(tmp_path / "new/turned.png") as image:
        assert_finds(model.detect(image)[0], boxes, zoom=5)
    lines = succeed("predict", folder / "run", tmp_path / "new", "--csv").out.splitlines()
    assert lines[0] == "input,class,score,left,top,right,bottom" and len(lines) == 4
    assert "from 0 to 1" in refusal("predict", folder / "run", tmp_path / "new", "--conf", "25")


def test_the_report_shows_the_misses(folder, tmp_path):
    write_part(tmp_path / "set", [201, 202], ".", ".", "voc")
    save_image(tmp_path / "set/201.png", scene(200)[0])
    succeed("report", folder / "run", "--data", tmp_path / "set", "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert f"<dt>missed</dt><dd>1 {NAMES[scene(201)[1][0][0]]}</dd>" in page and "mAP50" in page


def test_a_resumed_run_is_the_same(folder, tmp_path):
    command = "train", folder / "toy.net", "-o", tmp_path / "build", "--out", tmp_path / "run"
    succeed(*command, "--stop-after", "2")
    succeed(*command, "--resume", "--stop-after", "4")
    assert [each["val_map"] for each in logged(tmp_path / "run")] == [
        each["val_map"] for each in logged(folder / "run")[:4]
    ]


def test_arrays_may_have_more_boxes_to_validate_on(folder):
    x, crowded = np.zeros((2, 3, 48, 48)), [[2, at, at, at + 6, at + 6] for at in range(40)]
    model = convgen.compile(folder / "toy.net", target="cpu", threads=1, augment="none", normalize="none")
    (last,) = model.fit((x, [crowded[:1], []]), validation=(x, [crowded, []]), epochs=1, progress=False)
    assert model.definition.detector.classes == 3 and 0 <= last["val_map"] <= last["val_map50"] < 1


@pytest.fixture(scope="module", params=["float", "int8"])
def exported(request, folder):
    """A model, some inputs, and a row for each of their boxes."""
    model = convgen.load(folder / "run", target="cpu", threads=1)
    x = model.training_data().validation.take(slice(4))[0]
    if request.param == "int8":
        assert "mAP50" in succeed("quantize", folder / "run", "-o", folder / "int8").out
        assert as_json("evaluate", folder / "int8")["map"] > logged(folder / "run")[-1]["val_map"] - 0.05
        model = convgen.load(folder / "int8", threads=1)
    rows = [
        [at, *box["box"], box["score"], box["number"]]
        for at, each in enumerate(model.detect(x))
        for box in each["boxes"]
    ]
    assert len(rows) >= 5
    return model, x, np.array(rows)


def test_onnx_decodes(exported, tmp_path):
    model, x, rows = exported
    model.export(tmp_path / "toy.onnx")
    onnx.checker.check_model(tmp_path / "toy.onnx", full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(tmp_path / "toy.onnx", options)
    (boxes,) = session.run(["boxes"], {"input": x.astype(np.float32)})
    edge, score = (0.5, 0.05) if "int8" in repr(model) else (2e-3, 1e-5)  # runtimes round int8 sums in other ways
    boxes, rows = (each[np.lexsort((each[:, 1], each[:, 0]))] for each in (boxes, rows))
    assert (np.abs(boxes - rows) <= [0, *[edge] * 4, score, 0]).all()
    assert session.run(["boxes"], {"input": x[:1].astype(np.float32)})[0].shape == (0, 7)


PROGRAM = """\
#include <stdio.h>
#include "toy.h"
int main(void) {
  static toy_arena arena;
  static uint8_t pixels[TOY_INPUT_SIZE];
  static float outputs[TOY_OUTPUT_SIZE];
  toy_box boxes[24], again[24];
  for (int sample = 0; fread(pixels, sizeof pixels, 1, stdin); sample++) {
    toy_predict_bytes(&arena, pixels, 1, outputs);
    const int count = toy_boxes(outputs, TOY_CONF, TOY_IOU, boxes, 24);
    for (int i = 0; i < TOY_INPUT_SIZE; i++) toy_input(&arena)[i] = INPUT(pixels[i % 3 * 48 * 48 + i / 3]);
    if (toy_boxes_of_run(toy_run(&arena), TOY_CONF, TOY_IOU, again, 24) != count) return 1;
    for (int i = 0; i < 2 * count; i++) {
      const toy_box b = (i % 2 ? again : boxes)[i / 2];
      printf("%d %f %f %f %f %f %d\\n", sample, b.left, b.top, b.right, b.bottom, b.score, b.label);
    }
  }
}
"""


@needs("gcc")
def test_c_decodes(exported, tmp_path):
    model, x, rows = exported
    model.export(tmp_path, cpu="generic")
    (tmp_path / "main.c").write_text(PROGRAM)
    as_input = "(x) / TOY_INPUT_SCALE + TOY_INPUT_ZERO_POINT" if "int8" in repr(model) else "x"
    strict = ["gcc", "-Wall", "-Wextra", "-Werror", f"-DINPUT(x)={as_input}"]
    subprocess.run([*strict, "-fsyntax-only", "example.c"], cwd=tmp_path, check=True)
    subprocess.run([*strict, "main.c", *tmp_path.glob("toy*.c"), "-lm", "-o", "main"], cwd=tmp_path, check=True)
    out = subprocess.run([tmp_path / "main"], input=x.tobytes(), capture_output=True, check=True).stdout
    np.testing.assert_allclose(np.loadtxt(out.splitlines()), rows.repeat(2, axis=0), atol=2e-3)


def test_c_does_not_train(folder, tmp_path):
    assert "cannot train a detector" in run("export", folder / "run", "--train", "-o", tmp_path).err


@pytest.mark.sweep(every=2)
def test_an_epoch_in_bfloat16(target, folder):
    model = convgen.compile(folder / "toy.net", target=target, threads=1, precision="bfloat16")
    (first,) = model.fit(folder / "set", stop_after=1, progress=False)
    wanted = logged(folder / "run")[0]
    assert first["val_loss"] == pytest.approx(wanted["val_loss"], rel=0.05)
    assert first["val_map50"] == pytest.approx(wanted["val_map50"], abs=0.05)


@needs_mpi
@pytest.mark.slow
def test_ranks_score_all_images_together(folder, tmp_path):
    # In float32, rounding errors grow from step to step until the two runs part.
    options = {"target": "cpu", "threads": 1, "precision": "float64"}
    script = f"import convgen; convgen.compile({str(folder / 'toy.net')!r}, distributed=True, **{options})"
    status, output = ending_of(launch("-c", f"{script}.fit(out={str(tmp_path / 'run')!r}, stop_after=2)"))
    assert status == 0, output
    last, alone = logged(tmp_path / "run")[1], as_json("evaluate", tmp_path / "run")
    _, wanted = convgen.compile(folder / "toy.net", **options).fit(stop_after=2, progress=False)
    assert last["loss"] == pytest.approx(wanted["loss"], abs=1e-6)
    assert [last["val_map50"], last["val_map"]] == pytest.approx([alone["map50"], alone["map"]], abs=1e-6)


def test_bare_class_numbers_are_the_models_for_scoring_but_not_for_training(folder, tmp_path):
    write_part(tmp_path, range(140, 150), "images", "labels", "yolo")
    assert as_json("evaluate", folder / "run", "--data", tmp_path)["map50"] > 0.9
    model = convgen.compile(folder / "toy.net", weights=folder / "run")
    assert model.training_data(tmp_path).schema.class_names == ("0", "1")


def test_weights_go_on_with_other_classes(folder, tmp_path):
    for number in range(1, 4):
        pixels, boxes = scene(number)
        save_image(tmp_path / f"{number}.png", pixels)
        write(tmp_path / f"{number}.xml", voc_text(boxes, names=[f"new {number}"] * 2))
    model = convgen.compile(folder / "toy.net", weights=folder / "run")
    assert model.training_data(folder / "test").schema.class_names == NAMES
    assert model.training_data(tmp_path).schema.class_names == ("new 1", "new 2", "new 3")
    assert model.definition.detector.classes == 3
    assert "did not learn" in refusal("evaluate", folder / "run", "--data", tmp_path)
