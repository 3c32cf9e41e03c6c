"""CSV files and `path label` lists, as editors and spreadsheets save them."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cilbench import InputError
from cilbench.data.labels import clean_label
from tests.support.layouts import (
    SPLITS,
    assert_official_split,
    load_data,
    write_file,
    write_table,
    write_tree,
)
from tests.support.layouts import TRAIN as TRAIN_SAMPLES


@pytest.mark.parametrize(
    ("suffix", "header", "row"),
    [
        ("csv", "File Name,Label", 'images\\{},"{} "'),
        ("csv", "path, label", "images/{}, {}"),
        ("csv", "path;label", "images/{};{}"),
        ("csv", "sep=;\npath;label", "images/{};{}"),
        ("csv", "", "images/{},{}"),
        ("tsv", "path\tlabel", "./images/{}\t{}"),
        ("txt", "", "images/{} {}"),
        ("txt", "path label", "images\\{}\t{}"),
        ("txt", "path,label", "{},{}"),
    ],
)
def test_a_list_with_a_byte_order_mark_and_crlf(tmp_path, suffix, header, row):
    write_tree(tmp_path, pattern="images/{name}")
    for split, samples in SPLITS.items():
        text = "\n".join([header, *(row.format(sample.name, sample.label) for sample in samples), "", ""])
        (tmp_path / f"{split}.{suffix}").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_official_split(load_data(tmp_path / f"train.{suffix}"))
    assert_official_split(load_data(tmp_path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\nx,y", "no image column with a standard name; set image_column"),
        ("path,breed\n0x0.png,pug", "no label column with a standard name; set label_column"),
        ("path,label,label\n0x0.png,a,b", "2 columns named 'label'"),
        ("path,label\nabsent.png,0", "line 2: there is no file 'absent.png'"),
        ("path,label\n0x0.png,", r"line 2 \(0x0.png\): the label is ''"),
        ("path,label\n0x0.png,cat, black", "line 2 has more cells"),
        ('path,label\n0x0.png,"cat\n0x1.png,dog', "cannot be read as CSV"),
        ("path,label\n0x0.png,Cat\n0x1.png,cat", "differ only in case"),
        ("path,label\n0x0.png,cat.\n0x1.png,cat", "differ only in punctuation"),
        ("path,label\n0x0.png,oak_tree\n0x1.png,oak tree", "differ only in punctuation"),
        ("path,label,split\n0x0.png,0,train\n0x0.png,0,test", "listed twice"),
        ("path,label\n0x0.png,cat\n./0x0.png,dog", "listed twice.*'cat'.*'dog'"),
        ("path,label\n0x0.png,cat\n0x1.png,dog\n0x2.png,cat dog", "line 4.*'cat dog' lists several classes"),
        ("path,label\n0x0.png,cat|dog\n0x1.png,dog|cat", "lists several classes"),
        ("path,label\n0x0.png,['cat']", "lists several classes"),
        ("path,label\n0x0.png,caf\xe9", "save it as UTF-8"),
        ("path,label\n", "lists no images"),
        ("My images\npath,label\n0x0.png,cat", "remove any lines above the header"),
        ("My images,\n,\npath,label\n0x0.png,cat", "header in line 3"),
        ("path,label\n0x0.png,7\n0x1.png,1.23E+05", "line 3.*among whole numbers"),
        ("path,label\n0x0.png,cat\n0x1.png,#N/A", "line 3.*marks a missing value"),
        ('path,label\n0x0.png,7\n0x1.png,"1,200"', "line 3.*among whole numbers"),
        ("path,label\n0x0.png,cat\tdog", "a name on one line"),
    ],
)
def test_an_ambiguous_csv_file_is_refused(tmp_path, content, message):
    file = write_file(
        write_tree(tmp_path, {"": TRAIN_SAMPLES[:3]}, "{name}") / "index.csv", content.encode("latin-1")
    )
    with pytest.raises(InputError, match=message):
        load_data(file)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0x0.png 3 0 0 8 8", "line 1, has '3 0 0 8 8' after the path"),
        ("0x0.png 3\n0x1.png", "line 2.*the label is ''"),
        ("0x0.png\n0x1.png", "no label column"),
    ],
)
def test_an_ambiguous_plain_list_is_refused(tmp_path, content, message):
    file = write_file(write_tree(tmp_path, {"": TRAIN_SAMPLES[:3]}, "{name}") / "index.txt", content)
    with pytest.raises(InputError, match=message):
        load_data(file)


def test_exact_scientific_notation_is_a_whole_number(tmp_path):
    rows = [f"{sample.name},{('7', '1.200E+03')[index % 2]}" for index, sample in enumerate(TRAIN_SAMPLES)]
    write_file(write_tree(tmp_path, {"": TRAIN_SAMPLES}, "{name}") / "index.csv", "\n".join(rows))
    assert load_data(tmp_path).classes == [7, 1200]


def test_multiple_labels_in_a_parquet_cell_are_refused(tmp_path):
    file = write_table(tmp_path / "all.parquet", TRAIN_SAMPLES, label=["cat", "dog", "cat dog"] * 10)
    with pytest.raises(InputError, match="'cat dog' lists several classes"):
        load_data(file)


@given(
    st.integers(0, 10**9),
    st.sampled_from(["{}", " {} ", "{:012}", "{}.0", "{:.18e}"]),
    st.text(st.characters(categories=["L", "M"])),
)
def test_a_label_does_not_depend_on_its_spelling(number, spelling, text):
    assert clean_label(spelling.format(number)) == clean_label(float(number)) == number
    assert clean_label(unicodedata.normalize("NFD", f" x\xa0 {text}x")) == clean_label(f"x {text}x")
