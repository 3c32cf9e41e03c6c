"""The split-name rule, applied through every reader."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cilbench import InputError
from cilbench.data.split_names import are_split_names, parse_split_name
from tests.support import layouts
from tests.support.layouts import EXTRA, SPLITS, TEST, TRAIN, WRITERS, assert_official_split, load_data

for_each_writer = pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)


@pytest.mark.parametrize(
    ("name", "role", "affix"),
    [
        ("TRAINING", "train", ()),
        ("tRaIn", "train", ()),
        ("TrainImages", "train", ()),
        ("trainval", "train", ("val",)),
        ("train2017", "train", ("2017",)),
        ("testset", "test", ()),
        ("PublicTest", "test", ("public",)),
        ("seg_test", "test", ("seg",)),
        ("Validation data", "val", ()),
        ("split=dev", "val", ()),
    ],
)
def test_split_names_are_parsed(name, role, affix):
    parsed = parse_split_name(name)
    assert (parsed.role, parsed.affix) == (role, affix)


@pytest.mark.parametrize("name", ["contest", "trainer", "oval", "valley", "device", "train_test_split", ""])
def test_other_words_are_not_split_names(name):
    assert parse_split_name(name) is None


def test_class_names_with_split_words_are_not_splits():
    assert not are_split_names(["train", "test_tube", "cat"])
    assert not are_split_names(["bullet_train", "test_tube"])


@for_each_writer
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "eval"),
        ("train", "dev"),
        ("train", "test_set"),
        ("seg_train", "seg_test"),
        ("Training", "VALID"),
        ("trainval", "test"),
        ("cifartrain", "cifartest"),
    ],
)
def test_a_held_out_split_is_recognized(tmp_path, write, train, test):
    assert_official_split(load_data(write(tmp_path, {train: TRAIN, test: TEST})))


@for_each_writer
@pytest.mark.parametrize("extra", ["trainval", "test_corrupted", "val"])
def test_exact_names_take_precedence_and_are_not_merged(tmp_path, write, extra):
    data = load_data(write(tmp_path, SPLITS | {extra: EXTRA}))
    assert_official_split(data)
    assert data.split_description == f"trains on 'train', tests on 'test'; {extra!r} unused"


@for_each_writer
@pytest.mark.parametrize(
    ("train", "test", "extra"),
    [
        ("train", "val", "dev"),
        ("train", "test_a", "test_b"),
        ("train", "test_v2", "val"),
        ("train_big", "test", "train_small"),
        ("train", "holdout", None),
        ("learn", "test", None),
        ("birds_train", "flowers_test", None),
    ],
)
def test_ambiguous_names_are_refused_and_the_suite_keys_settle_them(tmp_path, write, train, test, extra):
    write(tmp_path, {train: TRAIN, test: TEST} | ({extra: EXTRA} if extra else {}))
    with pytest.raises(InputError, match="test_split") as refusal:
        load_data(tmp_path)
    assert repr(test) in str(refusal.value) or repr(train) in str(refusal.value)
    assert_official_split(load_data(tmp_path, train_split=train, test_split=test))


@for_each_writer
def test_a_split_is_generated_only_without_a_sign_of_one_or_on_request(tmp_path, write):
    alone = load_data(write(tmp_path / "a", {"train": TRAIN}))
    requested = load_data(write(tmp_path / "b"), test_split="generated")
    assert alone.generated_split and requested.generated_split and alone.digest == requested.digest
    assert (len(alone.train.labels), len(alone.test.labels)) == (24, 6)


@pytest.mark.parametrize("data", ["digits", None])
@pytest.mark.parametrize("key", ["train_split", "test_split"])
def test_a_key_that_names_no_split_is_refused(tmp_path, data, key):
    with pytest.raises(InputError, match=f"{key} is 'holdout'"):
        load_data(data or layouts.write_tree(tmp_path, {"": TRAIN}, "{label}/{name}"), **{key: "holdout"})


@pytest.mark.parametrize(
    ("write", "entry"),
    [
        (layouts.write_tree, "{}"),
        (layouts.write_csv_files, "{}.csv"),
        (layouts.write_path_lists, "{}.txt"),
        (layouts.write_metadata_csv, "{}/metadata.csv"),
        (layouts.write_metadata_jsonl, "{}"),
        (layouts.write_parquet_files, "{}.parquet"),
        (layouts.write_hub_shards, "data/{}-00000-of-00002.parquet"),
        (layouts.write_hub_directories, "default/{}/0000.parquet"),
        (layouts.write_npz_files, "{}.npz"),
    ],
)
def test_the_path_of_one_split_finds_the_other(tmp_path, write, entry):
    write(tmp_path)
    assert_official_split(load_data(tmp_path / entry.format("train")))
    with pytest.raises(InputError, match="is a held-out split of 'train'"):
        load_data(tmp_path / entry.format("test"))
    alone = load_data(tmp_path / entry.format("test"), train_split="test", test_split="generated")
    assert len(alone.train.labels) + len(alone.test.labels) == len(TEST)
    assert load_data(
        tmp_path / entry.format("train"), test_split="generated"
    ).dataset_info.counts == dict.fromkeys(layouts.CLASSES, 8)


@pytest.mark.parametrize("write", [layouts.write_csv_column, layouts.write_parquet_column])
class TestSplitColumn:
    @pytest.mark.parametrize("column", ["set", "subset", "Usage", "any name"])
    def test_it_is_recognized_by_its_values(self, tmp_path, write, column):
        assert_official_split(load_data(write(tmp_path, column=column)))

    @pytest.mark.parametrize("column", ["subset", "is_train"])
    def test_other_values_need_the_suite_keys(self, tmp_path, write, column):
        write(tmp_path, {"1": TRAIN, "0": TEST}, column)
        with pytest.raises(InputError, match=f"'0', '1' in the split column '{column}'"):
            load_data(tmp_path)
        assert_official_split(load_data(tmp_path, train_split=1, test_split=0))
        assert load_data(tmp_path, split_column="").generated_split

    def test_split_column_selects_any_column(self, tmp_path, write):
        write(tmp_path, {"a": TRAIN, "b": TEST}, "site")
        assert_official_split(load_data(tmp_path, split_column="site", train_split="a", test_split="b"))

    def test_a_misspelled_value_is_refused(self, tmp_path, write):
        with pytest.raises(InputError, match="'tset' in the split column"):
            load_data(write(tmp_path, SPLITS | {"tset": EXTRA}))


def test_two_split_columns_are_refused(tmp_path):
    names = ["train"] * 30 + ["test"] * 21
    layouts.write_table(tmp_path / "all.parquet", TRAIN + TEST, official=names, other=names[::-1])
    with pytest.raises(InputError, match="set split_column to one of 'official', 'other'"):
        load_data(tmp_path)
    assert_official_split(load_data(tmp_path, split_column="official"))


def make_spellings(words):
    return st.builds(
        lambda word, case, template: template.format(case(word)),
        st.sampled_from(words),
        st.sampled_from([str.lower, str.upper, str.title]),
        st.sampled_from(["{}", "{}", "{}_set", "{}set", "{} data", "seg_{}", "my{}", "{}2017", "{}-v2"]),
    )


@pytest.fixture(scope="module")
def expected_digest(tmp_path_factory):
    return load_data(layouts.write_tree(tmp_path_factory.mktemp("reference"))).digest


@settings(max_examples=80)
@given(
    write=st.sampled_from(WRITERS),
    train=make_spellings(["train", "training"]),
    test=make_spellings(["test", "testing", "val", "valid", "validation", "eval", "dev", "holdout"]),
    wrapper=st.sampled_from(["", "archive", "my data/v1"]),
    seed=st.integers(0, 999),
)
def test_any_layout_and_spelling_gives_the_same_digest_or_a_refusal(
    tmp_path_factory, expected_digest, write, train, test, wrapper, seed
):
    root, generator = tmp_path_factory.mktemp("layout"), random.Random(seed)
    write(root / wrapper, {train: generator.sample(TRAIN, 30), test: generator.sample(TEST, 21)})
    try:
        digest = load_data(root).digest
    except InputError as error:
        assert "test_split" in str(error)
        digest = load_data(root, train_split=train, test_split=test).digest
    assert digest == expected_digest
