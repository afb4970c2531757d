"""The list of files in a data set's card."""

import contextlib

import pytest
import yaml
from huggingface_hub import DatasetCard, DatasetCardData
from hypothesis import given
from hypothesis import strategies as st

from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import find_files, find_splits
from yalm_jax.errors import UserError

pytestmark = pytest.mark.quick

NAMES = "a.jsonl b.jsonl data/0.jsonl data/1.jsonl data/cover.png sample/train.jsonl sample/val.jsonl"
SPLITS = [
    {"split": "train_sft", "path": ["data/*", "a.jsonl"]},
    {"split": "dev", "path": "b.jsonl"},
    {"split": "test", "path": "data/1.jsonl"},
]


@pytest.fixture(scope="module")
def data_set(tmp_path_factory):
    folder = tmp_path_factory.mktemp("set [1]")
    for name in NAMES.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text('{"text": "a"}\n')

    def with_card(configs, encoding="utf-8", newline="\n"):
        card = DatasetCard(f"---\n{DatasetCardData(configs=configs).to_yaml()}\n---\n# A data set\n")
        (folder / "README.md").write_text(str(card), encoding, newline=newline)
        return folder

    return with_card


def names(folder, files):
    return " ".join(str(file.relative_to(folder)) for file in files)


@pytest.mark.parametrize(
    ("configs", "train", "validation"),
    [
        ([{"config_name": "all", "data_files": SPLITS}], "a.jsonl data/0.jsonl", "b.jsonl"),
        ([{"config_name": "all", "data_files": "*.jsonl"}], "a.jsonl b.jsonl", ""),
        ([{"config_name": "all", "data_files": {"train": "b.*", "validation": "a.*"}}], "b.jsonl", "a.jsonl"),
        ([{"config_name": "all", "data_dir": "sample"}], "sample/train.jsonl", "sample/val.jsonl"),
        ([{"config_name": n, "data_files": f"{n}.jsonl"} for n in "abc"], "a.jsonl b.jsonl", ""),
        ([{"config_name": n, "data_files": f"{n}.jsonl", "default": n == "b"} for n in "ab"], "b.jsonl", ""),
    ],
)
def test_a_card_decides_the_files_and_their_splits(data_set, configs, train, validation):
    for saved in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        folder = data_set(configs, *saved)
        for given_paths in ([folder], sorted(folder.iterdir())):
            assert [names(folder, files) for files in find_splits(given_paths, Reader())[:2]] == [
                train,
                validation,
            ]


def test_a_card_above_the_files_sorts_them_and_leaves_out_none_that_it_does_not_know(data_set):
    folder = data_set([{"config_name": "default", "data_files": SPLITS}])
    train, *_ = find_splits([folder / "data/*.jsonl", folder / "sample/train.jsonl"], Reader())
    assert names(folder, train) == "data/0.jsonl sample/train.jsonl"
    assert names(folder, find_files([folder])) == "b.jsonl"
    assert names(folder, find_files([folder], split="test")) == "data/1.jsonl"


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ("[a.jsonl, gone.jsonl]", "lists gone.jsonl, which is missing"),
        ("gone/*", "which is missing"),
        ("../*", "not in its folder"),
        ("[{split: train}]", "Cannot read the list of files"),
        ("[a.jsonl\n  b: c", "line 5 is not YAML"),
        ("[" * 5000, "Cannot read the list of files"),
    ],
    ids=range(6),
)
def test_a_card_that_cannot_be_followed_is_refused(data_set, listed, message):
    (card := data_set([]) / "README.md").write_text(
        f"---\nconfigs:\n- config_name: a\n  data_files: {listed}\n---\n"
    )
    with pytest.raises(UserError, match=message):
        find_splits([card.parent], Reader())


@given(
    st.recursive(
        st.sampled_from(["a.jsonl", "**", "test", "", None, 1]),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(
                st.sampled_from(["config_name", "data_files", "data_dir", "split", "path"]), inner
            )
        ),
    )
)
def test_any_card_is_read_or_refused_in_words(data_set, configs):
    (card := data_set([]) / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    with contextlib.suppress(UserError):
        assert find_splits([card.parent], Reader()).train
