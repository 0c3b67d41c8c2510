import json
import shutil
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from recipes.helpers import (
    read_splits,
    write_random_images,
)

from hyperpeft import recipes
from hyperpeft.recipes import Settings
from hyperpeft.recipes.data import (
    find_images,
    load_training_splits,
)
from hyperpeft.recipes.data.layouts.list_files import read_text_lists
from hyperpeft.recipes.data.layouts.vpt import read_json_entries
from hyperpeft.recipes.training.trainer import Trainer


@pytest.mark.parametrize("layout", ["vtab", "noah", "vpt"])
def test_list_layouts_match_class_directories(dataset, layout):
    directories, lists = dataset("splits"), dataset(layout)
    assert {split: len(samples) for split, samples in read_splits(lists).items()} == {
        "train": 18,
        "val": 6,
        "test": 9,
    }
    for settings in ({}, {"shots": 2, "seed": 1}, {"with_val": True}):
        assert read_splits(lists, **settings) == read_splits(directories, **settings)


@pytest.mark.parametrize("pattern", ["seg_{}", "{}Set", "{0}/{0}", "{0}2017/{0}2017"])
def test_renamed_splits_are_not_read_as_classes(dataset, tmp_path, pattern):
    root = dataset("splits")
    for split in ("train", "test"):
        shutil.copytree(root / split, tmp_path / "other" / pattern.format(split))
    with pytest.raises(ValueError, match="Name the splits train/"):
        read_splits(tmp_path / "other")


@pytest.mark.parametrize(
    "directories",
    [
        ["train", "test"],
        ["Train", "Valid"],
        ["train", "test1"],
        ["train", "eval"],
        ["trainval/cat", "eval/cat"],
        ["fold1/cat", "fold2/cat"],
        ["train_images", "test_images"],
        ["myTrainData", "myTestData"],
        ["cat", "dog", "test"],
        ["cat/train", "cat/test", "dog/train", "dog/test"],
        ["train/cat", "train/dog", "train/val"],
    ],
    ids=" ".join,
)
def test_split_directories_without_classes_are_rejected(tmp_path, directories):
    with pytest.raises(ValueError, match="Name the splits train/"):
        read_splits(write_random_images(tmp_path, directories))


@pytest.mark.parametrize(
    "classes", [["test_tube", "toy_train", "valley"], ["bus", "train"], ["invalid", "valid"]], ids=" ".join
)
def test_class_names_may_contain_split_words(tmp_path, classes):
    assert load_training_splits(write_random_images(tmp_path, classes), Settings()).classes == classes


def test_class_names_match_across_splits_regardless_of_case(dataset):
    root = dataset("splits")
    expected = read_splits(root)
    (root / "test/red").rename(root / "test/RED")
    (root / "val/green").rename(root / "val/Green ")
    assert load_training_splits(root, Settings()).classes == ["blue", "green", "red"]
    for split, images in read_splits(root).items():
        assert sorted(images) == sorted(expected[split])


def test_two_spellings_of_a_class_in_one_directory_are_rejected(tmp_path):
    write_random_images(tmp_path, ["Cat", "cat", "dog"])
    if len(list(tmp_path.iterdir())) < 3:
        pytest.skip("the file system ignores case")
    with pytest.raises(ValueError, match=r"Cat and .*cat differ only in case"):
        read_splits(tmp_path)


def test_published_shot_list_is_preferred(dataset):
    root = dataset("noah")
    names = [f"{color}/train5.png" for color in ("blue", "green", "red")]
    draw = "".join(f"{name} {label}\n" for label, name in enumerate(names))
    (root / "annotations/train_meta.list.num_shot_1.seed_2").write_text(draw)
    samples = load_training_splits(root, Settings(shots=1, seed=2)).splits["train"]
    assert [Path(sample.path) for sample in samples] == [root / "images" / name for name in names]


@pytest.mark.parametrize("absent", ["val", "test"])
@pytest.mark.parametrize("layout", ["splits", "vpt"])
def test_class_missing_from_a_scored_split_shifts_no_labels(dataset, layout, absent):
    root = dataset(layout)
    expected = read_splits(root)
    expected[absent] = [pair for pair in expected[absent] if pair[1] != 0]
    if layout == "splits":
        shutil.rmtree(root / absent / "blue")
    else:
        entries = json.loads((root / f"{absent}.json").read_text())
        (root / f"{absent}.json").write_text(json.dumps({k: v for k, v in entries.items() if v != 2}))
    assert read_splits(root) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_list_encoding_and_whitespace_do_not_change_a_run(dataset, tiny, tmp_path, outcome, encoding):
    clean, messy = dataset(name="clean"), dataset(name="mes données")
    (messy / "images/red").rename(messy / "images" / unicodedata.normalize("NFD", "très rouge 2"))
    for file in messy.glob("*.txt"):
        text = file.read_text().replace("/red/", "/très rouge 2/").replace("/", "\\")
        file.write_bytes(
            ("\n" + text.replace(".png ", ".png \t")).replace("\n", " \r\n\r\n").encode(encoding)
        )
    results = [recipes.train(root, tmp_path / "runs" / root.name, **tiny) for root in (clean, messy)]
    assert results[0]["classes"] == results[1]["classes"]
    assert outcome(tmp_path / "runs/clean") == outcome(tmp_path / "runs/mes données")


def test_json_key_order_and_path_separators_are_ignored(dataset):
    root = dataset("vpt")
    expected, entries = read_splits(root), json.loads((root / "train.json").read_text())
    rewritten = {path.replace("/", "\\"): float(label) for path, label in reversed(entries.items())}
    (root / "train.json").write_text(json.dumps(rewritten), encoding="utf-8-sig")
    (root / "images").rename(root / "Images")
    assert read_splits(root) == expected


@pytest.mark.parametrize("layout", ["splits", "flat"])
def test_non_image_files_and_unusual_names_do_not_change_the_splits(dataset, layout):
    root = dataset(layout)
    expected = read_splits(root, shots=3)
    for path in list(root.rglob("*.png")):
        path.rename(path.with_name(f"é {path.stem}.PNG"))
    for directory in [root, *filter(Path.is_dir, root.rglob("*"))]:
        for name in (".DS_Store", "._a.png", "Thumbs.db", "notes.txt", ".cache/a.png", "__MACOSX/a.png"):
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text("not an image")
    assert read_splits(root, shots=3) == expected


@pytest.mark.parametrize(
    ("filename", "image_format"),
    [
        ("a.jp2", "JPEG2000"),
        ("a.TGA", "TGA"),
        ("a.pcx", "PCX"),
        ("a.pnm", "PPM"),
        ("a.qoi", "QOI"),
        ("a.jpe", "JPEG"),
        ("a.mpo", "MPO"),
        ("a", "PNG"),
        ("a.001", "JPEG"),
    ],
)
def test_every_format_that_pillow_decodes_is_found(tmp_path, filename, image_format):
    Image.new("RGB", (8, 8)).save(tmp_path / filename, image_format)
    for name in ("README", "features.h5", "labels.xml", "clip.mpg"):
        (tmp_path / name).write_text("not an image")
    assert find_images(tmp_path) == [str(tmp_path / filename)]


FILENAMES = st.text("aZ09 é名_-.,#'", min_size=1, max_size=12).map(lambda name: f"x{name}.png")


@given(
    st.dictionaries(FILENAMES, st.integers(0, 99), min_size=1), st.sampled_from(["\n", "\r\n", "\r", "\n\n"])
)
def test_any_filename_round_trips_through_a_list(tmp_path_factory, entries, newline):
    root = tmp_path_factory.mktemp("list")
    for name in entries:
        (root / name).touch()
    (root / "a.txt").write_bytes(newline.join(f"{name} {label}" for name, label in entries.items()).encode())
    samples = read_text_lists(root, {"train": root / "a.txt"}, [root]).splits["train"]
    assert {Path(sample.path).name: sample.label for sample in samples} == entries


@given(st.dictionaries(st.text('a":,{\\\né'), st.integers(0, 9) | st.text('a":\\')))
def test_json_entries_have_their_line_numbers(tmp_path_factory, entries):
    file = tmp_path_factory.mktemp("json") / "train.json"
    file.write_text(json.dumps(entries, indent=1))
    assert read_json_entries(file) == [
        (line, key, str(value)) for line, (key, value) in enumerate(entries.items(), 2)
    ]


@pytest.mark.parametrize(
    ("layout", "name", "old", "new", "message"),
    [
        ("vtab", "test.txt", b"test1.png 0", b"gone.png 0", r"test.txt:2: .*gone.png does not exist"),
        ("vtab", "test.txt", b"test1.png 0", b"test1.png", r"test.txt:2: expected a path and an integer"),
        ("vtab", "test.txt", b"test1.png 0", b"test1.png -1", r"test.txt:2: expected a path and an integer"),
        ("vtab", "val200.txt", b"val1.png 0", b"val1.png 3", r"val200.txt:2: label 3 is outside"),
        ("vtab", "val200.txt", b"val1.png", b"\xe9.png", r"val200.txt:2: this is not UTF-8"),
        ("vtab", "images/red/test2.png", b"IDAT", b"oops", r"test.txt:9: cannot read .*test2.png"),
        ("noah", "annotations/val_meta.list", b"val1", b"gone", r"(?s)3 problem.*val_meta.list:2: .*:6: "),
        ("vpt", "val.json", b"blue/val1", b"gone", r"val.json:3: .*gone.png does not exist"),
        ("vpt", "val.json", b'val1.png": 2', b'val1.png" 2', r"val.json:3: Expecting ':'"),
        ("vpt", "val.json", b": 2,", b": [2],", r"val.json:1: unexpected JSON structure"),
        ("splits", "test/red/test2.png", b"PNG", b"GIF", r"cannot read .*test2.png"),
    ],
)
def test_data_errors_are_located_before_training(dataset, tiny, monkeypatch, layout, name, old, new, message):
    root = dataset(layout)
    (root / name).write_bytes((root / name).read_bytes().replace(old, new))
    monkeypatch.delattr(Trainer, "train_step")
    with pytest.raises(ValueError, match=message):
        recipes.train(root, root.parent / "run", **tiny)


def test_empty_class_list_is_rejected(dataset):
    root = dataset()
    (root / "classes.txt").write_text("\n")
    with pytest.raises(ValueError, match=r"classes\.txt is empty"):
        read_splits(root)
