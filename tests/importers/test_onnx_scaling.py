"""The input scaling of an imported model, and what else a file's metadata says of its data."""

from dataclasses import fields, is_dataclass, replace
from typing import Literal, get_args, get_origin, get_type_hints

import numpy as np
import onnx
import pytest

from convgen import Error
from convgen.data.schema import VERSION, ImageOptions, Schema
from convgen.exporters.onnx.graph import SCHEMA_KEY, onnx_model
from convgen.language import parse_model
from tests.onnx_tools import error_of, from_onnx, graph, in_runtime, in_twin

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
TORCHVISION = f"mean={MEAN.tolist()} std={STD.tolist()}"
ULTRALYTICS = {"author": "Ultralytics", "task": "classify", "names": "{0: 'cat', 1: \"it's\"}"}
PIXELS = np.random.default_rng(0).integers(256, size=(2, 3, 4, 4)).astype(np.float32)
OWN = {
    "none": "s=Identity(x)",
    "bytes": "s=Div(x,255f)",
    "unit": f"m=Reshape({MEAN.tolist()}f,[3,1,1]); d=Reshape({STD.tolist()}f,[3,1,1]); c=Sub(x,m); s=Div(c,d)",
}


def classifier(own="none", **metadata):
    model = graph("N,3,4,4", f"{OWN[own]}; a=Conv(s,w2x3x3x3,w2); p=GlobalAveragePool(a); y=Flatten(p)")
    onnx.helper.set_model_props(model, metadata)
    return model


def by_channel(mean, std):
    return (PIXELS - np.reshape(mean, (-1, 1, 1))) / np.reshape(std, (-1, 1, 1))


def assert_feeds_the_graph(result, model, expected):
    """From an image's pixels, read as the schema says."""
    x = PIXELS * np.float32(result.schema.image.white / 255)
    assert error_of(in_twin(result.definition, result.tensors, x), in_runtime(model, np.float32(expected))) < 1e-5


@pytest.mark.parametrize(
    ("own", "options", "expected"),
    [
        ("none", {"normalize": TORCHVISION}, by_channel(255 * MEAN, 255 * STD)),
        ("none", {"normalize": "imagenet"}, by_channel(255 * MEAN, 255 * STD)),
        ("none", {"normalize": "imagenet", "white": 1}, by_channel(255 * MEAN, 255 * STD)),
        ("none", {"normalize": TORCHVISION, "white": 65535}, by_channel(255 * MEAN, 255 * STD)),
        ("none", {"normalize": "mean=0.5 std=0.5"}, PIXELS / 127.5 - 1),
        ("none", {"normalize": "mean=0.5"}, PIXELS / 255 - 0.5),
        ("none", {"normalize": "std=255"}, PIXELS / 255),
        ("none", {"normalize": "mean=[104, 117, 123]"}, by_channel([104, 117, 123], 1)),
        ("none", {"normalize": "none"}, PIXELS),
        ("none", {"normalize": "mean=[104, 117, 123]", "is_bgr": True}, by_channel([123, 117, 104], 1)[:, ::-1]),
        ("none", {"normalize": "imagenet", "is_bgr": True}, by_channel(255 * MEAN, 255 * STD)[:, ::-1]),
        ("bytes", {}, PIXELS),
        ("bytes", {"normalize": "std=255"}, PIXELS),
        *(("unit", {"normalize": how}, PIXELS / 255) for how in (None, "none", "std=255", "imagenet", TORCHVISION)),
    ],
)
def test_pixels_are_scaled_once_also_after_an_export(own, options, expected):
    model = classifier(own)
    result = from_onnx(model, **options)
    assert_feeds_the_graph(result, model, expected)
    exported = onnx_model(result.definition, result.tensors, result.schema)
    assert_feeds_the_graph(from_onnx(exported), model, expected)
    if "is_bgr" not in options and (own, options.get("normalize")) != ("unit", "std=255"):  # that would be twice
        assert_feeds_the_graph(from_onnx(exported, **options), model, expected)


@pytest.mark.parametrize(
    ("own", "how", "message"),
    [
        ("bytes", "imagenet", "scaled twice"),
        ("bytes", "mean=0.5 std=0.5", "scaled twice"),
        ("unit", "mean=0.5 std=0.5", "scaled twice"),
        ("none", "mean=0 std=1", "from 0 to 1, or from 0 to 255"),
    ],
)
def test_a_scaling_with_two_readings_is_refused(own, how, message):
    with pytest.raises(Error, match=message):
        from_onnx(classifier(own), normalize=how)


@pytest.mark.parametrize(
    ("shape", "factor"), [("1,28,28", 255), ("3,50", 1), ("1,1,50", 1), ("8,5,5", 1), ("28,28", 1), ("784", 1)]
)
def test_only_an_image_models_numbers_are_converted(shape, factor):
    result = from_onnx(graph(f"N,{shape}", "y=Relu(x)"), normalize="mean=0.1307 std=0.3081")
    assert np.allclose([result.scaling.mean / 0.1307, result.scaling.std / 0.3081], factor)
    assert result.schema.image.white == factor  # so an image file is right for each


@pytest.mark.parametrize(
    ("own", "metadata", "expected"),
    [
        ("none", ULTRALYTICS, PIXELS / 255),
        ("bytes", ULTRALYTICS, PIXELS),
        ("none", {"Image.NominalPixelRange": "Normalized_1_1"}, PIXELS / 127.5 - 1),
        ("none", {"Image.NominalPixelRange": "NominalRange_0_255", "Image.BitmapPixelFormat": "Bgr8"}, PIXELS[:, ::-1]),
    ],
)
def test_a_scaling_from_metadata(own, metadata, expected):
    model = classifier(own, **metadata)
    assert_feeds_the_graph(from_onnx(model), model, expected)


def test_the_option_comes_before_the_metadata_and_a_bare_graph_has_no_scaling():
    model = classifier(**ULTRALYTICS)
    assert_feeds_the_graph(from_onnx(model, normalize="imagenet"), model, by_channel(255 * MEAN, 255 * STD))
    bare = from_onnx(classifier())
    assert not bare.is_scaling_known
    assert not from_onnx(onnx_model(bare.definition, bare.tensors, bare.schema)).is_scaling_known


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (ULTRALYTICS["names"], ("cat", "it's")),
        ("{1: 'b', 0: 'a'}", ("a", "b")),
        ('{"0": "ä", "1": "10"}', ("ä", "10")),
        ("['a', 'b']", ("a", "b")),
        ("{0: 'a', 2: 'b'}", ()),
        ("{0: 'a', 1: 'b', 2: 'c'}", ()),
        ("{0: str(1), 1: 'b'}", ()),
        ("[" * 5000, ()),
    ],
    ids=range(8),
)
def test_class_names_from_metadata(text, names):
    assert from_onnx(classifier(names=text)).schema.class_names == names


def test_a_backbone_keeps_how_inputs_are_read_but_not_the_classes():
    backbone = from_onnx(classifier(**ULTRALYTICS), output="a")
    assert backbone.schema == Schema(resize="crop", image=ImageOptions(white=255))


def test_arrays_for_a_channels_last_graph_are_read_as_it_reads_them():
    model = graph("N,5,5", "t=Transpose<perm=[0,2,1]>(x); y=Conv(t,w2x5x3)")
    assert from_onnx(model).schema.channel_axis == "last"


def filled(kind):
    """A value of this type, with nothing undecided or empty."""
    origin, parts = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{each.name: filled(hints[each.name]) for each in fields(kind) if each.name != "named"})
    if origin is tuple:
        return tuple(map(filled, parts[:1] * 2 if parts[-1] is ... else parts))
    if origin:
        return parts[0] if origin is Literal else filled(parts[0])
    return "utf-8" if kind is str else kind(1)


def test_an_export_carries_the_whole_schema_and_an_old_one_keeps_its_version():
    result, schema = from_onnx(classifier("unit")), replace(filled(Schema), version=VERSION)
    schema = replace(schema, table=replace(schema.table, delimiter=";"))
    schema = replace(schema, named=(("a", schema),))
    model = onnx_model(result.definition, result.tensors, schema)
    assert from_onnx(model).schema == schema
    assert Schema().version == VERSION
    old = (
        '{"kind": "classes", "class_names": ["a", "b"], "columns": [], "feature_columns": [], "label_columns": [], '
        '"resize": "stretch", "palette": [], "pixel_range": [0, 255], "version": 1}'
    )
    onnx.helper.set_model_props(model, {SCHEMA_KEY: old})
    again = from_onnx(model)
    assert again.schema == Schema.from_json(old)
    assert (again.schema.version, again.schema.resize, again.is_scaling_known) == (1, "stretch", True)


def test_inputs_on_a_large_offset_are_centred_in_float64():
    definition = parse_model("input 2; dense 2 bias=false", "offset.net")
    mean = np.array([1e7 + 0.3, -2e7])
    tensors = {"input.mean": mean, "input.std": np.float32([0.01, 0.02]), "dense1.weight": np.eye(2, dtype=np.float32)}
    model, x = onnx_model(definition, tensors, Schema()), mean + np.array([[0.01, -0.03]])
    onnx.checker.check_model(model, full_check=True)
    again = from_onnx(model)
    for outputs in (in_runtime(model, x), in_twin(again.definition, again.tensors, x)):
        assert error_of(outputs, np.array([[1, -1.5]])) < 1e-5
