"""Tables: their dialects, columns, image files, labels and errors. No test here decodes an image."""

import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from recipes.helpers import write_random_images

from hyperpeft.recipes import Settings
from hyperpeft.recipes.data import TableColumns, read_dataset
from hyperpeft.recipes.data.layouts.tables.cells import detect_decimal_mark, parse_number

CLEAN = "image,label\n1.jpg,cat\n2.jpg,café\n3.jpg,cat\n"
EXPECTED = {"all": {"1.jpg": "cat", "2.jpg": "café", "3.jpg": "cat"}}


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def read_labels(root, data, preferred=None, splits=("train", "val", "test"), **settings):
    """By split and relative path: a class name, a list of them, or a list of regression values."""
    dataset = read_dataset(data, splits, Settings(**settings), preferred)

    def get_labels(sample):
        if dataset.task == "single-label":
            return dataset.classes[sample.label]
        return [value if dataset.task == "regression" else dataset.classes[value] for value in sample.targets]

    return {
        split: {Path(sample.path).relative_to(root).as_posix(): get_labels(sample) for sample in samples}
        for split, samples in dataset.splits.items()
    }


@pytest.fixture
def read_table(tmp_path):
    def read(content, name="labels.csv", files=("1.jpg", "2.jpg", "3.jpg"), **settings):
        create_files(tmp_path, *files)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_labels(tmp_path, tmp_path / name, **settings)

    return read


EQUIVALENT_TABLES = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "header case and spaces": CLEAN.replace("image,label", " File Name , LABEL "),
    "empty rows": CLEAN.replace("\n", "\n,\n \n"),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "title": f"Images,\n,\n{CLEAN}",
    "title with commas above semicolons": "Cats, dogs, and others\n" + CLEAN.replace(",", ";"),
    "export details": f"Exported,2026-01-01\nBy,Ann\n{CLEAN}",
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "extension case": CLEAN.replace("jpg", "JPG"),
    "ids": CLEAN.replace(".jpg", ""),
    "ids as floats": CLEAN.replace(".jpg", ".0"),
    "repeated row": CLEAN + "1.jpg,cat\n",
    "pandas index and notes": ',notes,class,id\n0,"a,\nb",cat,1\n1,c,café,2\n2,d,cat,3\n',
    "unknown names": "Tier,Foto\ncat,1.jpg\ncafé,2.jpg\ncat,3.jpg\n",
}


@pytest.mark.parametrize("form", EQUIVALENT_TABLES)
def test_table_of_a_spreadsheet_equals_the_clean_one(read_table, form):
    assert read_table(EQUIVALENT_TABLES[form]) == EXPECTED


@given(
    labels=st.lists(st.text('abc,;|"é=', min_size=1, max_size=4), min_size=3, max_size=3),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_label_survives_any_dialect(tmp_path_factory, labels, delimiter, quoting):
    root, expected = tmp_path_factory.mktemp("table"), dict(zip(EXPECTED["all"], labels, strict=True))
    create_files(root, *expected)
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("image", "label"), *expected.items()])
    (root / "labels.csv").write_bytes(text.getvalue().encode())
    assert read_labels(root, root / "labels.csv", task="single-label") == {"all": expected}


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("", {}, "has no data rows"),
        ("image\n1.jpg\n", {}, "needs a column of images and a column of labels"),
        (CLEAN.encode("cp1252"), {}, "labels.csv:3: this is not UTF-8"),
        (CLEAN.partition("\n")[2], {}, r"labels.csv:1: '1.jpg' is an image.*header row"),
        (
            "image,age,breed\n1.jpg,2,a\n",
            {},
            "'age', 'breed' could each.*are 'image', 'age', 'breed'.*--label-c",
        ),
        ("left,right,label\n1.jpg,2.jpg,a\n", {}, "'left', 'right' could each be the image column"),
        ("image,label,Label\n1.jpg,a,b\n", {"label_column": "LABEL"}, "2 columns are named"),
        (CLEAN, {"label_column": "breed"}, "no column 'breed'.*are 'image', 'label'"),
        (CLEAN, {"label_column": "image"}, "selected twice"),
        ("image,label,notes\n1.jpg,,a\n", {}, "the column 'label' is empty"),
        (CLEAN.replace(".jpg", ".png"), {}, "such as '1.png', name no image files.*--image-directory"),
        (CLEAN + '3.jpg,"cat\n2.jpg,dog\n', {}, "labels.csv:5: invalid CSV"),
        (CLEAN.replace("café", "Cat"), {}, "labels.csv:3: the label 'Cat' differs from 'cat'"),
        (CLEAN + "1.jpg,dog\n", {}, r"labels.csv:5: .*\['cat'\] in .*labels.csv:2"),
        ("image,age\n1.jpg,1,5\n", {"task": "regression"}, "labels.csv:2: the row has more cells"),
        ('image,age\n1.jpg,7\n2.jpg,"1,234"\n', {"task": "regression"}, "labels.csv:3: '1,234'.*thousands"),
        ("image;age\n1.jpg;1.234\n", {"task": "regression"}, "labels.csv:2: '1.234'.*thousands"),
        ("image;age\n1.jpg;1,5\n2.jpg;2,5\n3.jpg;3.5\n", {"task": "regression"}, "labels.csv:4: .*'3.5'"),
        ("image,age\n1.jpg,1\n2.jpg,nan\n", {"task": "regression"}, "labels.csv:3: column 'age'"),
        ("image,age\n1.jpg,1e30\n", {"task": "regression"}, "labels.csv:2: .*rescale"),
        ("image,age\n1.jpg,1\n2.jpg,2.5\n", {}, "labels.csv:3: .*--task regression"),
        ("image,label\n1.jpg,a\n2.jpg,b\n3.jpg,a b\n", {}, "labels.csv:4: .*--task multi-label"),
        ("image,a,b\n1.jpg,0,1\n2.jpg,1,1\n", {}, "labels.csv:3: 2 label columns are set"),
        ("image,a\n1.jpg,0\n2.jpg,1\n", {"task": "multi-label"}, "--task single-label"),
        ("image,tags\n1.jpg,a;b|c\n", {"task": "multi-label"}, "--label-separator"),
        ("image,label,split\n1.jpg,a,train\n2.jpg,b,tset\n", {}, "labels.csv:3: .*found 'tset'"),
    ],
)
def test_invalid_or_ambiguous_table_names_the_cause(read_table, content, settings, message):
    with pytest.raises(ValueError, match=message):
        read_table(content, **settings)


def test_bad_rows_are_reported_together_with_their_physical_lines(read_table):
    content = 'Title\n\nimage,label,notes\n1.jpg,cat,"two\nlines"\n2.jpg,\n3.jpg,#N/A\n4.jpg,cat\n,cat\n'
    with pytest.raises(ValueError, match="4 problem") as error:
        read_table(content)
    problems = [line.partition("labels.csv:")[2] for line in str(error.value).splitlines()[1:]]
    expected = [
        "6: column 'label': the label is empty",
        "7: column 'label': '#N/A'",
        "8: there is no",
        "9: the image",
    ]
    assert [problem[: len(start)] for problem, start in zip(problems, expected, strict=True)] == expected


@pytest.mark.parametrize(
    "content",
    [
        "id,age\n1,1234.5\n2,-0.125\n3,7\n",
        "id;age\n1;1234,5\n2;-0,125\n3;7\n",
        "id;age;notes\n1;1.234,5;a\n2;\N{MINUS SIGN}0,125;b\n3;7,0;c\n",
        "id\tage\n1\t1\N{NO-BREAK SPACE}234,5\n2\t-1,25E-01\n3\t7\n",
        'id,age\n1,"1,234.5"\n2,-.125\n3,+7\n',
    ],
)
def test_numbers_are_read_in_either_convention(read_table, content):
    assert read_table(content, task="regression") == {
        "all": {"1.jpg": [1234.5], "2.jpg": [-0.125], "3.jpg": [7]}
    }


@given(
    st.lists(st.floats(-1e9, 1e9), min_size=1), st.sampled_from([0, 1, 2, 3, 4]), st.booleans(), st.booleans()
)
def test_column_of_numbers_is_read_exactly_or_is_ambiguous(values, decimals, is_grouped, uses_comma):
    cells = [f"{value:{',' if is_grouped else ''}.{decimals}f}" for value in values]
    if uses_comma:
        cells = [cell.translate(str.maketrans(",.", ".,")) for cell in cells]
    mark = detect_decimal_mark(cells, ";" if uses_comma else ",")
    if mark is None:
        assert (decimals, is_grouped) == (0, True)
    else:
        assert [parse_number(cell, mark) for cell in cells] == [round(value, decimals) for value in values]


@pytest.mark.parametrize(
    "content",
    [
        "id,tags\n1,a b\n2,b\n3,\n",
        "id,tags\n1,b; a;\n2,b\n3\n",
        "id,tags\n1,a|b\n2,b\n3,\n",
        'id,tags\n1,"a, b"\n2,b\n3,\n',
        "id,tags\n1,\"['a', 'b']\"\n2,['b']\n3,[]\n",
        "id,tags\n1,['a' 'b']\n2,['b']\n3,[]\n",
        "id,tags\n1,a\n2,b\n1,b\n3,\n",
        "id,b,notes,a\n1,1,x,1.0\n2,TRUE,y,0\n3,no,z,0e0\n",
    ],
)
def test_multi_label_forms_are_equivalent(read_table, content):
    assert read_table(content, task="multi-label") == {
        "all": {"1.jpg": ["a", "b"], "2.jpg": ["b"], "3.jpg": []}
    }


def test_zero_fraction_does_not_make_another_class(read_table):
    assert set(read_table("image;label\n1.jpg;3\n2.jpg;3.0\n3.jpg;3,00\n")["all"].values()) == {"3"}


def test_one_hot_columns_are_single_labels(read_table):
    assert read_table("image,cat,café\n1,1,0\n2,0,1\n3,1,0\n") == EXPECTED


def test_integer_labels_are_ordered_by_value_and_are_not_taken_for_ids(tmp_path):
    create_files(tmp_path, "2.jpg", "10.jpg", "5.jpg", "6.jpg")
    (tmp_path / "labels.csv").write_text("digit,scan\n10,2\n2,10\n2,5\n10,6\n")
    dataset = read_dataset(tmp_path / "labels.csv", ["train"], Settings())
    assert (dataset.classes, dataset.columns.image) == (["2", "10"], "scan")


def test_row_order_does_not_affect_the_samples(read_table):
    header, *rows = CLEAN.splitlines()
    assert list(read_table("\n".join([header, *rows[::-1]]))["all"]) == list(read_table(CLEAN)["all"])


def test_only_the_requested_splits_are_validated(read_table):
    content = "image,label,usage\n1.jpg,a,Training\n2.jpg,b,valid\ngone.jpg,,TEST\n"
    assert read_table(content, splits=["train", "val"]) == {"train": {"1.jpg": "a"}, "val": {"2.jpg": "b"}}
    assert list(read_table(content.rpartition("gone")[0], label_column="label", split_column="none")) == [
        "all"
    ]


def test_stored_columns_and_separator_apply_unless_a_flag_replaces_them(read_table):
    content, preferred = "id,habitat,diet\n1,open sea,fish\n", TableColumns("id", ["habitat"], None, ";")
    assert read_table(content, task="multi-label", preferred=preferred) == {"all": {"1.jpg": ["open sea"]}}
    assert read_table(content, task="multi-label", preferred=preferred, label_column="diet") == {
        "all": {"1.jpg": ["fish"]}
    }


@pytest.mark.parametrize(
    ("name", "expected_directory", "other_directory"),
    [
        ("train.csv", "train_images", "test_images"),
        ("test.csv", "test", "train"),
        ("trainLabels.csv", "train/train", "test/test"),
        ("labels.csv", "images", "masks"),
    ],
)
def test_kaggle_image_directory_is_found(read_table, name, expected_directory, other_directory):
    filenames = ["007.png", "1.2.840.png"]
    files = [
        f"{directory}/{file}" for directory in (expected_directory, other_directory) for file in filenames
    ]
    labels = read_table("id_code,diagnosis\n7,0\n1.2.840,1\n", name, files)
    assert labels == {"all": {f"{expected_directory}/007.png": "0", f"{expected_directory}/1.2.840.png": "1"}}


def test_equal_ids_in_split_directories_are_distinct_images(read_table):
    files = ["images/train/1.png", "images/train/2.png", "images/test/1.png"]
    assert read_table("id,label,split\n1,a,train\n2,b,train\n1,b,test\n", files=files) == {
        "train": {files[0]: "a", files[1]: "b"},
        "test": {files[2]: "b"},
    }


def test_ambiguous_image_is_not_guessed(read_table, tmp_path):
    content = "id,label\n1,a\n2,b\n"
    with pytest.raises(ValueError, match=r"both .*left and .*right.*--image-directory"):
        read_table(content, files=["left/1.png", "left/2.png", "right/1.png", "right/2.png"])
    assert list(read_table(content, files=[], image_directory=tmp_path / "right")["all"]) == [
        "right/1.png",
        "right/2.png",
    ]
    with pytest.raises(ValueError, match=r"labels.csv:2: '1' matches both .*1.jpg and .*1.png"):
        read_table(content, files=["left/1.jpg"], image_directory=tmp_path / "left")


def test_given_image_directory_is_searched_recursively(read_table, tmp_path):
    files = ["scans/part_1/a/1.png", "scans/part_2/2.png"]
    labels = read_table("id,label\n1,a\n2,b\n", files=files, image_directory=tmp_path / "scans")
    assert labels == {"all": {files[0]: "a", files[1]: "b"}}


def test_hugging_face_layouts_give_their_splits(tmp_path):
    expected = {"train": {"train/1.png": "a", "train/2.png": "b"}, "test": {"test/1.png": "b"}}
    create_files(tmp_path, "train/1.png", "train/2.png", "test/1.png")
    (tmp_path / "train/metadata.csv").write_text("file_name,kind\n1.png,a\n2.png,b\n")
    (tmp_path / "test/metadata.jsonl").write_text(json.dumps({"file_name": "1.png", "kind": "b"}))
    assert read_labels(tmp_path, tmp_path) == expected
    (tmp_path / "metadata.csv").write_text("file_name,label\ntrain/1.png,a\ntrain/2.png,b\ntest/1.png,b\n")
    assert read_labels(tmp_path, tmp_path) == expected


def test_captions_do_not_replace_class_directories(tmp_path):
    write_random_images(tmp_path, ["cat", "dog"], count=1)
    (tmp_path / "metadata.csv").write_text("file_name,text\ncat/0.png,asleep\ndog/0.png,awake\n")
    assert read_labels(tmp_path, tmp_path) == {"all": {"cat/0.png": "cat", "dog/0.png": "dog"}}
    assert read_labels(tmp_path, tmp_path, label_column="text")["all"]["cat/0.png"] == "asleep"


@pytest.mark.parametrize(
    "directories", [["train", "test"], ["train", "new"], ["train_images", "extra"], ["images"]]
)
def test_kaggle_directory_is_not_read_as_classes(tmp_path, directories):
    write_random_images(tmp_path, directories, count=1)
    (tmp_path / "train.csv").write_text(CLEAN)
    with pytest.raises(ValueError, match=r"pass its path: .*train.csv"):
        read_labels(tmp_path, tmp_path)
