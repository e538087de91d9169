"""Stored JSON is checked against the annotations of the classes that it becomes."""

import json
from pathlib import Path

import pytest

from convgen import Error
from convgen.data.schema import ImageOptions, MaskOptions, Schema, TableOptions, WindowOptions
from convgen.util.stored import decoded, stored_fields


def test_a_schema_comes_back_as_it_was():
    schema = Schema(
        "mask",
        ("a", "\udce9"),
        palette=((0, 0, 0), (1, 2, 3)),
        target_range=(0, 0.5),
        group=-1,
        table=TableOptions(header=False, delimiter="\t", encoding="utf-8"),
        image=ImageOptions(white=255, bands=(2, 0), shape=(3, 8, 8), crop_share=0.875),
        mask=MaskOptions(colors=((0, 0, 0), (9, 9, 9)), void=(1, 1, 1)),
        window=WindowOptions(4, "time", 0.5),
        named=(("left", Schema(mask=MaskOptions(void=255), version=1)),),
    )
    again = Schema.from_json(schema.to_json())
    assert again == schema and again.to_json() == schema.to_json()


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"kind": "colours"}, "damaged, at 'kind'"),
        ({"class_names": "cat"}, "damaged, at 'class_names'"),
        ({"palette": [[1, 2]]}, "damaged, at 'palette'"),
        ({"image": {"white": -1}}, "damaged, at 'white'"),
        ({"window": {"stride": 2**70}}, "damaged, at 'stride'"),
        ({"version": 0}, "damaged, at 'version'"),
        ({"version": 3, "kind": "colours"}, "format version 3, from a newer convgen"),
    ],
)
def test_damage_is_named_with_its_field(fields, message):
    text = json.dumps({"version": 2} | fields)
    with pytest.raises(Error, match=f"a.json .*{message}"), stored_fields(text, Path("a.json"), 2) as stored:
        decoded(Schema, stored)
