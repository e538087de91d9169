"""CSV files, as people save them."""

import gzip

import numpy as np
import pytest

import convgen
from convgen.data.readers.tabular import chunks, table
from convgen.data.schema import Schema
from convgen.training.splits import evaluation_split
from tests.data_files import greys, inputs_of, model_state, read, save_all

CLEAN = "width,height,class\n1.5,2,café\n-3.25,40,tea\n0.125,6e2,milk\n7,8.5,tea\n"
VALUES = [[1.5, 2], [-3.25, 40], [0.125, 600], [7, 8.5]]
BODY = CLEAN.partition("\n")[2]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
QUOTED = "".join('"' + line.replace(";", '","') + '"\n' for line in GERMAN.splitlines())


def written(folder, content, name="d.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


SAVED = {
    "clean": CLEAN,
    "no header": BODY,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "decimal commas, no header": GERMAN.partition("\n")[2],
    "decimal commas in quotes": QUOTED,
    "tabs": GERMAN.replace(";", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "blanks": CLEAN.replace(",", "   "),
    "padding": CLEAN.replace(",", " , "),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN[:-1],
    "byte-order mark": BODY.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "Windows": GERMAN.encode("cp1252"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title": "Drinks\n\n" + CLEAN,
    "title, no header": "Drinks\n" + BODY,
    "padded title": "Drinks, by size;;\n;;\n" + GERMAN,
    "title as wide as the table": "Drinks, by size, all shops\n" + CLEAN,
    "Excel's hint": "sep=;\n" + GERMAN,
    "NumPy's header": "# " + CLEAN,
    "pandas' index": "".join(f"{at - 1 if at else ''},{line}\n" for at, line in enumerate(CLEAN.splitlines())),
    "last delimiter": CLEAN.replace("\n", ",\n"),
    "last delimiter on samples": CLEAN.replace(BODY, BODY.replace("\n", ",\n")),
    "empty column": CLEAN.replace(",", ",,"),
    "empty column, no header": BODY.replace(",", ",,"),
    "letter case": CLEAN.replace("width,height,class", "WIDTH,Height,CLASS").replace("8.5,tea", "8.5,Tea"),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it(tmp_path, way):
    clean = read(written(tmp_path, CLEAN, "clean.csv"), (2,)).schema
    path = written(tmp_path, SAVED[way])
    train = read(path, (2,)).train
    assert train.inputs.tolist() == VALUES
    assert [train.schema.class_names[label].lower() for label in train.targets] == ["café", "tea", "milk", "tea"]
    assert evaluation_split(model_state((2,)), path, clean).targets.tolist() == [0, 2, 1, 2]
    assert inputs_of(path, (2,), clean)[1].tolist() == VALUES


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(tmp_path, encoding):
    path = written(tmp_path, ("a,class\n" + "1.2345678901234567890,tea\n" * 50_000 + "2,café\n").encode(encoding))
    assert read(path, (1,)).schema.class_names == ("café", "tea")


def test_a_packed_table_and_cells_with_delimiters(tmp_path):
    text = 'a,class,note\n1,"x, y","two\nlines"\n2,"say ""z""",\n'
    train = read(written(tmp_path, gzip.compress(text.encode()), "d.csv.gz"), (1,), train="drop note").train
    assert [train.schema.class_names[label] for label in train.targets] == ["x, y", 'say "z"']
    assert train.name(1).endswith("d.csv.gz:4")


@pytest.mark.parametrize(
    ("content", "train", "message"),
    [
        (CLEAN + "\n1,tea\n", "", "d.csv:7: this row has 2 values, but the table has 3"),
        (CLEAN + "1,2,3,tea\n", "", "d.csv:6: this row has 4 values"),
        (CLEAN + "1,thé\n1,2,3,thé\n", "", "d.csv:6: this row has 2 values"),
        ("1,tea\n" + BODY, "", "d.csv:1: this row has 2 values"),
        (CLEAN + '1,"2,tea\n3,4,tea\n', "", "d.csv:6: .* quote left open"),
        (CLEAN + "1,,tea\n", "", 'd.csv:6: column height is empty.*`drop "height"`'),
        (CLEAN + "NaN,1,tea\n", "", "d.csv:6: column width holds 'NaN'"),
        (CLEAN + "1e99,1,tea\n", "", r"row 4 \(.*d.csv:6\) has inf"),
        ("?,1,tea\n" + BODY, "", "d.csv:1: column 0 holds '[?]'"),
        ("0,about 1,2\n1,3,1\n0,4,1\n", "label 0", "d.csv:1: column 1 holds 'about 1'"),
        ("1,,\n" + BODY, "", "d.csv:1: the label in column 2 is missing"),
        (CLEAN + '"1,23",1,tea\n', "", "same decimal mark"),
        (GERMAN + "1.23;1;tea\n", "", "same decimal mark"),
        ("a,b,label\n1,2,0\n\n3,4,7\n", "", r"row 1 \(.*d.csv:4\) has 7"),
        ("a,b,label\n1,2,0\n3,4,-1\n", "", "has -1"),
        ("a,b,label\n1,2,0\n3,4,1.5\n", "", "has 1.5"),
        ("a,b,label\n1,2,0\n3,4,NA\n", "", "d.csv:3: the label in column label is missing"),
        ("0,5,1\n1,5,0\n", "", "`label 0` or `label 2`"),
        (CLEAN, "label klass", "column klass.* Did you mean class"),
        (CLEAN, "drop 3", "count from 0 to 2"),
        ("a,b,c,class\n1,2,3,x\n", "", "3 columns of inputs .* Write `input 3`"),
        ("a,b,town,class\n1,2,Ur,x\n", "", '`drop "town"`'),
        ("a,b,town,kind\n1,2,Ur,x\n", "", '`label "town"; drop "kind"`'),
        ("a,b,kind\n5 kg,2,x\n", "", "must be numbers, and a holds '5 kg'"),
        ("id,a,b,label\n1,2,3,0\n2,2,3,1\nTotal,4,6,1\n", "", "d.csv:4: the row 'Total' seems to sum up"),
        ("a,b\n1,2\n", "", "no column of labels"),
        ("a,b,class\n", "", "no samples"),
        ("", "", "no samples"),
        (b"PK\x03\x04", "", "is not text"),
        ("<!DOCTYPE html>\n<p>", "", "web page"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, train, message):
    with pytest.raises(convgen.Error, match=message):
        read(written(tmp_path, content), (2,), train=train)


@pytest.mark.parametrize(
    ("content", "train"),
    [
        ("2,10,20\n0,30,40\n", ""),
        ("10,20,2\n30,40,0\n", ""),
        ("Id,a,b,kind\n1,10,20,2\n2,30,40,0\n", ""),
        ("PassengerId,Survived,a,b\n1,2,10,20\n2,0,30,40\n", ""),
        ("a,Target,b\n10,2.0,20\n30,0.0,40\n", ""),
        ("a,kind of it,b,c\n10,2,20,x\n30,0,40,y\n", 'label "Kind Of It"; drop c'),
        ("10,2,20,1\n30,0,40,1\n", "label 1; drop -1"),
    ],
)
def test_the_label_column_is_found(tmp_path, content, train):
    split = read(written(tmp_path, content), (2,), train=train).train
    assert (split.inputs.tolist(), split.targets.tolist()) == ([[10, 20], [30, 40]], [2, 0])


@pytest.mark.parametrize(
    ("labels", "layers", "kind", "names", "targets"),
    [
        (("price", "1.5", "-2"), "dense 1", "values", ("price",), [[1.5], [-2]]),
        (("u,v", "1,2", "3,4"), "dense 2", "values", ("u", "v"), [[1, 2], [3, 4]]),
        (("wet,cold", "1,TRUE", "0,false"), "dense 2; sigmoid", "labels", ("wet", "cold"), [[1, 1], [0, 0]]),
        (("wet,cold", "0,1", "1,0"), "dense 2; softmax", "classes", ("wet", "cold"), [1, 0]),
        (("tags", "wet cold", "wet"), "dense 2; sigmoid", "labels", ("cold", "wet"), [[1, 1], [0, 1]]),
        (("tags", "a b|c", "c"), "dense 2; sigmoid", "labels", ("a b", "c"), [[1, 1], [0, 1]]),
        (("sick", "1", "0"), "dense 1; sigmoid", "labels", ("sick",), [[1], [0]]),
        (("sick", "M", "B"), "dense 1; sigmoid", "classes", ("B",), [[1], [0]]),
    ],
)
def test_kinds_of_labels(tmp_path, labels, layers, kind, names, targets):
    path = written(tmp_path, "a,b,c,{}\n5,6,7,{}\n8,9,9,{}\n".format(*labels))
    train = read(path, (3,), layers).train
    assert (train.schema.kind, train.schema.output_names(len(names)), train.targets.tolist()) == (kind, names, targets)
    assert evaluation_split(model_state((3,), layers), path, train.schema).targets.tolist() == targets


@pytest.mark.parametrize("count", [2, 150])
def test_a_mark_in_every_row_need_not_be_the_delimiter(tmp_path, count):
    train = read(written(tmp_path, "a,tags\n" + "5,x;y\n" * count), (1,), "dense 2; sigmoid").train
    assert (train.inputs[0].tolist(), train.schema.class_names) == ([5], ("x", "y"))
    for header in ("", "a;b, in cm;label\n", "a;b;label\n"):
        path = written(tmp_path, "Sizes, by shop\n" + header + "1,5;2,5;1\n" * count)
        assert read(path, (2,), train="label -1").train.inputs.tolist() == [[1.5, 2.5]] * count


def test_later_tables_go_by_place_only_without_a_header(tmp_path, capsys):
    path = written(tmp_path, "id,class,age,fare\n1,3,20,7.5\n2,1,40,70\n")
    with pytest.raises(convgen.Error, match='`label "class"` or `label "fare"`'):
        read(path, (2,), "dense 1")
    schema = read(path, (2,), "dense 1", "label fare").schema
    assert not capsys.readouterr().err
    inputs_of(written(tmp_path, "3,20,7.5\n"), (2,), schema)
    assert "taken to be id, class, age" in capsys.readouterr().err
    with pytest.raises(convgen.Error, match='`features "u" "v"'):
        inputs_of(written(tmp_path, "u,v\n1,2\n"), (2,), schema)
    with pytest.raises(convgen.Error, match="no column of labels: fare"):
        evaluation_split(model_state((2,), "dense 1"), written(tmp_path, "class,age,price\n3,20,1\n"), schema)


@pytest.mark.parametrize("label", ["", "?"])
def test_a_test_table_may_have_its_labels_left_open(tmp_path, label):
    written(tmp_path, CLEAN, "train.csv")
    written(tmp_path, f"width,height,class\n1,2,{label}\n", "test.csv")
    assert read(tmp_path, (2,)).validation is None


def test_amounts_with_units_are_no_classes(tmp_path):
    with pytest.raises(convgen.Error, match=r"d.csv:2: column price holds '\$5'"):
        read(written(tmp_path, "a,price\n1,$5\n2,$6\n3,$7\n"), (1,), "dense 1")


def test_a_header_of_numbers_is_no_sample(tmp_path):
    schema = read(written(tmp_path, "400,410,label\n1,2,0\n3,4,1\n"), (2,)).schema
    assert inputs_of(written(tmp_path, "410,400\n6,5\n"), (2,), schema)[1].tolist() == [[5, 6]]


def test_rows_marked_for_validation_are_never_trained_on(tmp_path):
    written(tmp_path, "a,label,split\n1,0,train\n2,1,val\n3,1,train\n", "train.csv")
    written(tmp_path, "a\n4\n", "test.csv")
    splits = read(tmp_path, (1,))
    assert (splits.train.rows.tolist(), splits.validation.rows.tolist()) == ([0, 2], [1])


def test_axes_are_not_labels(tmp_path):
    train = read(written(tmp_path, "x,y,z,activity\n1,2,3,walk\n4,5,6,run\n"), (3,)).train
    assert train.schema.label_columns == ("activity",)


def test_a_competitions_folder(tmp_path):
    written(tmp_path, "id,label,p0,p1,p2,p3\n" + "".join(f"{n},{n % 3},0,{n},2,255\n" for n in range(30)), "train.csv")
    test = written(tmp_path, "p3,P2,p1,p0,Id\n4,3,2,1,a7\n", "test.csv")
    written(tmp_path, "id,label\n", "sample_submission.csv")
    splits = read(tmp_path, (1, 2, 2))
    assert splits.train.inputs.dtype == np.uint8
    assert splits.train.inputs[5].tolist() == [[[0, 5], [2, 255]]]
    assert (len(splits.train), len(splits.validation)) == (27, 3)
    names, inputs = inputs_of(test, (1, 2, 2), splits.schema)
    assert (names, inputs.ravel().tolist()) == ([f"{test}:a7"], [1, 2, 3, 4])
    with pytest.raises(convgen.Error, match="has no column p2"):
        inputs_of(written(tmp_path, "p0,p1,q,p3\n1,2,3,4\n"), (1, 2, 2), splits.schema)


def test_pixels_in_one_cell_and_a_column_of_parts(tmp_path):
    text = "emotion,pixels,Usage\n2,1 2 3 4,Training\n0,5 6 7 8,PublicTest\n1,9 9 9 9,Training\n"
    splits = read(written(tmp_path, text), (1, 2, 2))
    assert (greys(splits.train), greys(splits.validation)) == ([1, 9], [5])
    assert splits.train.take(slice(None))[1].tolist() == [2, 1]
    with pytest.raises(convgen.Error, match=r"d.csv:5: column pixels holds 3 numbers, not 4"):
        read(written(tmp_path, text + "1,1 2 3,Training\n"), (1, 2, 2))


@pytest.mark.parametrize("last", ["255", "256", "-1", "0.5", "7.0"])
def test_a_large_table_is_cached_and_widens_late(tmp_path, monkeypatch, last):
    monkeypatch.setattr(chunks, "_CHUNK_LETTERS", 100)
    monkeypatch.setattr(chunks, "_CACHED_FROM", 100)
    path = written(tmp_path, "label,a,b\n" + "1,2,3\n" * 150 + f"2,4,{last}\n")
    first = read(path, (1, 2)).train
    assert first.inputs[:, 0].tolist() == [[2, 3]] * 150 + [[4, float(last)]]
    assert (first.inputs.dtype == np.uint8) == (last in ("255", "7.0"))
    with monkeypatch.context() as patch:
        patch.delattr(table.Table, "chunks")
        assert read(path, (1, 2)).train.fingerprint == first.fingerprint
    written(tmp_path, path.read_text().replace("2,4,", "2,5,"))
    assert read(path, (1, 2)).train.inputs[-1, 0, 0] == 5


@pytest.mark.parametrize(
    "content",
    [
        "file,class\ntrain/007.png,b\ntrain/8.bmp,a\n",
        "train\\007.png,b\ntrain\\8.bmp,a\n",
        "id,breed\n007,b\n8,a\n",
        "Id,Category\n007.PNG,b\n8.bmp,a\n",
        "patient_id,image_name,age,target\n1,007,50,b\n1,8,50,a\n",
        "path;label\nC:\\Users\\me\\train\\007.png;b\n/old/home/train/8.bmp;a\n",
    ],
)
def test_a_table_of_images(tmp_path, content):
    save_all(tmp_path, {"train/007.png": 7, "train/8.bmp": 8, "test/007.png": 99})
    path = written(tmp_path, content, "labels.csv")
    for source in (tmp_path, path):
        train = read(source, (1, 4, 4), "flatten; dense 2").train
        assert (greys(train), train.targets.tolist()) == ([7, 8], [1, 0])
    assert inputs_of(path, (1, 4, 4), train.schema)[0] == [train.name(0), train.name(1)]


def test_a_table_of_images_that_does_not_fit(tmp_path):
    save_all(tmp_path, {"a/1.png": 1, "b/1.png": 2, "b/2.png": 2})
    for content, message in [
        ("file,label\n2.png,0\n3.png,1\n", "d.csv:3: there is no image '3.png'"),
        ("file,label\n1.png,0\n", "d.csv:2: '1.png' may be"),
        ("file,label\na/2.png,0\n", "d.csv:2: there is no image 'a/2.png'"),
        ("file,age,town\n2.png,1,Ur\n", '`label "age"`'),
    ]:
        with pytest.raises(convgen.Error, match=message):
            read(written(tmp_path, content), (1, 4, 4))


def test_a_test_image_never_stands_in_for_a_missing_one(tmp_path):
    save_all(tmp_path, {"train/1.png": 1, "test/2.png": 2})
    with pytest.raises(convgen.Error, match="there is no image '2'"):
        read(written(tmp_path, "id,label\n1,0\n2,1\n", "train.csv"), (1, 4, 4))


def test_a_table_of_images_and_masks(tmp_path):
    save_all(tmp_path, {"images/1.png": 9, "masks/1.png": 2 * np.eye(4)})
    train = read(written(tmp_path, "image,mask\n1.png,1.png\n"), (1, 4, 4), "conv 3 1").train
    assert (greys(train), np.unique(train.targets).tolist()) == ([9], [0, 2])


def test_numbers_in_a_table_match_classes_that_are_named_by_numbers(tmp_path):
    schema = Schema("classes", ("5", "10", "20"))
    path = written(tmp_path, "a,b,label\n1,2,20\n3,4,5\n5,6,10\n")
    assert evaluation_split(model_state((2,)), path, schema).targets.tolist() == [2, 0, 1]
    with pytest.raises(convgen.Error, match=r"row 0 of .* has 1, but the classes are 5, 10, 20"):
        evaluation_split(model_state((2,)), written(tmp_path, "a,b,label\n1,2,1\n"), schema)


def test_a_sample_may_have_no_tag(tmp_path):
    train = read(written(tmp_path, "a,tags\n1,wet\n2,\n3,cold\n"), (1,), "dense 2; sigmoid").train
    assert (train.schema.class_names, train.targets.tolist()) == (("cold", "wet"), [[0, 1], [0, 0], [1, 0]])
