"""What exported C says of its inputs, and which files its example reads."""

import subprocess

import numpy as np
import pytest

import convgen
from convgen.data.schema import ImageOptions, Schema
from convgen.exporters.c import export_c
from tests.exporters.test_standalone import assert_close, make, predicted_by
from tests.portability.builds import needs
from tests.toys import compiled

pytestmark = needs("make", "cc")


def exported(folder, text, schema, **options):
    model = compiled(folder, text, **options)
    export_c(model.definition, model.tensors(), schema, folder)
    return model


def comments(path):
    return " ".join(line[2:].strip() for line in path.read_text().splitlines() if line.startswith("//"))


def example_of(folder):
    """A function from a file's text to its outputs, or else to the complaint."""
    example = make(folder)

    def outputs(text):
        (folder / "samples").write_bytes(text.encode())
        done = subprocess.run([example, folder / "samples"], capture_output=True, text=True)
        assert done.returncode in (0, 1)
        return done.stderr if done.returncode else [[*map(float, line.split())] for line in done.stdout.splitlines()]

    return outputs


def table(columns, features):
    return Schema("values", columns=tuple(columns), feature_columns=tuple(features))


@pytest.mark.parametrize(
    ("resize", "white", "phrases"),
    [
        ("crop", 255, ["to 255 for white", "largest centred part"]),
        ("stretch", 1, ["to 1 for white", "stretched to 4 rows of 5"]),
        ("pad", 65535, ["to 65535 for white", "fit inside 4 rows of 5, centred, and padded with zeros"]),
        ("auto", None, ["data's own units", "if that keeps 66% of it. Otherwise it is scaled to fit"]),
    ],
)
def test_both_files_say_how_images_are_read(resize, white, phrases, tmp_path):
    schema = Schema("classes", ("cat", "dog"), resize=resize, image=ImageOptions(white=white))
    exported(tmp_path, "input 3x4x5; flatten; dense 2", schema)
    for name in ("toy.h", "example.c"):
        for phrase in (*phrases, "[channels][height][width]", "red, green and blue"):
            assert phrase in comments(tmp_path / name)
    assert 'The classes, in order: "cat", "dog"' in comments(tmp_path / "toy.h")


@pytest.mark.parametrize(
    ("shape", "schema", "phrase"),
    [
        ("2x4x5", Schema(image=ImageOptions(raw="all", bands=(7, 3))), "bands 7, 3, counted from 0"),
        ("4x4x5", Schema(image=ImageOptions(white=255, transparency=False)), "are an image's bands, in order"),
        ("1x4x5", Schema(resize="pad", image=ImageOptions(white=1, padding="reflect")), "padded by mirroring"),
        ("60", Schema(channel_axis="last", image=ImageOptions(white=1, shape=(3, 4, 5))), "[height][width][channels]"),
        ("64", Schema(resize="stretch", image=ImageOptions(white=255)), "stretched to 8 rows of 8"),
    ],
)
def test_the_header_follows_the_stored_image_options(shape, schema, phrase, tmp_path):
    exported(tmp_path, f"input {shape}", schema)
    assert phrase in comments(tmp_path / "toy.h")


def test_columns_go_by_name_and_their_names_stay_text(tmp_path):
    names = ("400", 'a, "b"', "*/ %s čaj ??/", "end\\")
    exported(tmp_path, "input 4", table(("id", *names, "label"), names))
    assert r'inputs: "400", "a, \"b\"", "*/ %s čaj \?\?/", "end\\"' in comments(tmp_path / "toy.h")
    outputs, header = example_of(tmp_path), 'end\\,id,"a, ""b""",400,*/ %s čaj ??/,label'
    assert outputs(f'\ufeff{header}\r\n4,x,2,1,3,"p,q"\r\n8,,6,5,7,\r\n') == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert outputs('400;a, "b";*/ %s čaj ??/;end\\\n1;2;3;4') == outputs("1,2,3,4") == [[1, 2, 3, 4]]
    for row in ("4,x,2,1,3", "4,x,2,1,3,5,p", "4,x,,1,3,p", ""):
        assert "sample 1 must be 4" in outputs(f"{header}\n{row}")
    for text in (f"{header},400\n4,x,2,1,3,p,9", "400,b,c,d\n1,2,3,4", "1,2\n3,4", "0,1,2,3,4"):
        assert ", ".join(names) in outputs(text)


def test_columns_that_training_reordered_need_a_header(tmp_path):
    exported(tmp_path, "input 2x2", table(["x0", "y0", "x1", "y1"], ["x0", "x1", "y0", "y1"]))
    outputs = example_of(tmp_path)
    assert outputs("x0,y0,x1,y1\n1,2,3,4\n") == [[1, 3, 2, 4]]
    assert "needs a header" in outputs("1,2,3,4\n")


def test_a_row_of_a_table_with_no_header_is_never_taken_for_one(tmp_path):
    exported(tmp_path, "input 2", table("012", "01"))
    assert example_of(tmp_path)("1,0\n3,4\n") == [[1, 0], [3, 4]]


def test_a_line_for_each_reading_is_not_taken_for_channels(tmp_path):
    exported(tmp_path, "input 2x3", Schema())
    outputs = example_of(tmp_path)
    assert outputs("1 2 3\n4 5 6\n") == outputs("1 2 3 4 5 6") == [[1, 2, 3, 4, 5, 6]]
    assert "channels first" in outputs("1 4\n2 5\n3 6\n")


def test_inputs_that_floats_cannot_tell_apart_need_doubles(tmp_path):
    def export(mean, **options):
        model = compiled(tmp_path, "input 2", **options)
        scaling = {"input.mean": np.array([0, mean]), "input.std": np.float32([1, 0.01])}
        export_c(model.definition, scaling, Schema("values"), tmp_path / "c")

    with pytest.raises(convgen.Error, match=r"vary by 0.01 around 10000000.*`precision float64`.*subtract the offset"):
        export(1e7)
    assert not (tmp_path / "c").exists()
    export(1e7, precision="float64")
    assert_close(example_of(tmp_path / "c")("3,10000000.02"), [3, 2])
    export(0.1)
    assert_close(predicted_by([make(tmp_path / "c")], np.array([[3, 0.12]]), tmp_path), [3, 2])
