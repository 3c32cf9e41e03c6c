"""Domains from a table's column."""

import json

import pyarrow.parquet as pq
import pytest

from cilbench.data.labels import clean_domain
from cilbench.errors import InputError
from tests.support.layouts import TRAIN, load_data, write_lines, write_table, write_tree

DOMAINS = ["photo"] * 15 + ["clip art"] * 15


def write_list(root, domains=DOMAINS, header="path,label,style"):
    rows = [f"{sample.name},{sample.label},{domain}" for sample, domain in zip(TRAIN, domains, strict=True)]
    write_tree(root, {"train": TRAIN}, "{name}")
    return write_lines(root / "index.csv", [header, *rows])


def write_class_label_table(root):
    path = write_table(root / "all.parquet", TRAIN, style=[0] * 15 + [1] * 15)
    features = {"style": {"_type": "ClassLabel", "names": ["photo", "clip art"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pq.read_table(path).replace_schema_metadata(metadata), path)
    return path


@pytest.mark.parametrize(
    "write",
    [
        write_list,
        write_class_label_table,
        lambda root: write_table(root / "all.parquet", TRAIN, style=DOMAINS),
    ],
    ids=["list", "class-label", "parquet"],
)
def test_each_image_has_the_domain_of_its_row(tmp_path, write):
    data = load_data(write(tmp_path), domain_column="Style")
    found = {
        image.tobytes(): data.domain_names[domain]
        for split in (data.train, data.test)
        for image, domain in zip(split.images, split.domains, strict=True)
    }
    assert found == {sample.image.tobytes(): domain for sample, domain in zip(TRAIN, DOMAINS, strict=True)}


def test_column_is_not_a_domain_unless_it_is_requested(tmp_path):
    assert not load_data(write_list(tmp_path, header="path,label,domain")).domain_names


def test_domain_column_is_not_taken_for_the_split(tmp_path):
    data = load_data(write_list(tmp_path, header="path,label,subset"), domain_column="subset")
    assert data.domain_names == ["clip art", "photo"] and data.generated_split


@pytest.mark.parametrize(
    ("values", "expected"),
    [([3, 3.0, "3", " 3.0 ", "03"], "3"), ([-15, -15.0, "-15"], "-15"), ([0.5, "0.5"], "0.5")],
)
def test_spellings_of_a_number_are_one_domain(values, expected):
    assert {clean_domain(value) for value in values} == {expected}


@pytest.mark.parametrize(
    ("last_domain", "column", "message"),
    [
        ("", "style", "line 31: the domain is ''"),
        ("#N/A", "style", "line 31: the domain '#N/A' marks a missing value"),
        (
            "photo",
            "camera",
            "no column 'camera'; set domain_column to one of its columns: path, label, style",
        ),
        ("photo", "label", "'label', which holds the images or the labels"),
    ],
)
def test_invalid_domain_column_is_refused(tmp_path, last_domain, column, message):
    with pytest.raises(InputError, match=message):
        load_data(write_list(tmp_path, [*DOMAINS[:-1], last_domain]), domain_column=column)


def test_null_domain_in_parquet_is_refused(tmp_path):
    path = write_table(tmp_path / "all.parquet", TRAIN, style=[None, *DOMAINS[1:]])
    with pytest.raises(InputError, match="row 0: the domain is None"):
        load_data(path, domain_column="style")


def test_domain_column_is_refused_without_a_table(tmp_path):
    with pytest.raises(InputError, match="has image directories and no table"):
        load_data(write_tree(tmp_path), domain_column="style")
    with pytest.raises(InputError, match="the data is not a table"):
        load_data("digits", domain_column="style")
