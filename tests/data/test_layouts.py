"""Data sets as they are downloaded."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import documents_of, tokens_of
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import find_files, find_splits
from yalm_jax.data.store import SPLITS, TokenStore
from yalm_jax.errors import UserError

pytestmark = pytest.mark.quick

TEXTS = {split: [f"{split} text {n}" for n in range(4)] for split in ("train", "validation", "test")}


def write(folder, names, content="text\n"):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def prepared(yalm, out, *arguments):
    said = yalm("prepare", *arguments, "--tokenizer=bytes", "--out", out).err
    return *(documents_of(tokens_of(TokenStore(out), name)) for name in SPLITS), " ".join(said.split())


@pytest.mark.parametrize(
    ("train", "validation", "left_out"),
    [
        (
            "data/train-00000-of-00001.parquet",
            "data/validation-00000-of-00001.parquet",
            "data/test-0.parquet",
        ),
        ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz", "README.md"),
        ("c4-af.tfrecord-00000.json.gz", "c4-af-validation.tfrecord-00000.json.gz", "dataset_infos.json"),
        ("train/00.jsonl.zst train/test_1.jsonl", "val.jsonl.zst", "test.jsonl.zst LICENSE.txt"),
        ("eval_set/Train.CSV", "eval_set/Dev.CSV", "eval_set/Test.CSV README.md"),
        ("Stories-train.txt", "Stories-valid.txt", "README.md"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens README.txt LICENSE.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("train/00.jsonl.zst", "val.jsonl.zst", "SHA256SUMS.txt md5sum.txt"),
        ("contest.jsonl latest.jsonl license.jsonl", "", "cache-0123456789abcdef.arrow"),
        ("README.md api.md faq.md install.md testing.md training.md", "", ""),
        ("data/test-00000-of-00001.parquet", "", "README.md"),
        ("cooking.jsonl dog-training.jsonl unit-testing.jsonl web-dev.jsonl", "", "_SUCCESS"),
        ("cooking/0.jsonl self-evaluation/0.jsonl web-dev/0.jsonl", "", ""),
        ("a.txt b.txt c.txt the-test.txt", "", ""),
        ("forum/cooking.jsonl forum/web-dev.jsonl wiki/train.jsonl", "wiki/dev.jsonl", ""),
        ("extra.jsonl train.jsonl", "dev.jsonl", "test.jsonl"),
        ("web-dev-train.jsonl", "web-dev-val.jsonl", "web-dev-test.jsonl"),
        ("train.jsonl", "dev_matched.jsonl", "lambada_test.jsonl"),
        ("corpus.txt", "valid.txt", "test.txt"),
        ("split=train/part-0.parquet", "split=val/part-0.parquet", "split=test/part-0.parquet"),
        ("train/chunk1/0.jsonl", "validation/chunk1/0.jsonl", "test/chunk1/0.jsonl"),
        ("trainSet.csv", "devSet.csv", "testSet.csv"),
    ],
)
def test_names_decide_the_splits(tmp_path, train, validation, left_out):
    write(folder := tmp_path / "test", f"{train} {validation} {left_out}")
    expected = tuple([folder / name for name in names.split()] for names in (train, validation))
    found = find_splits([folder], Reader())
    assert (found[:2], find_splits([f"{folder}/*"], Reader())) == (expected, found)
    for pattern in ("*", "**/*.*"):  # as a shell expands them
        assert find_splits(sorted(folder.glob(pattern)), Reader()) == found


@pytest.mark.parametrize(
    "names",
    [
        "cooking.jsonl history.jsonl form-validation.jsonl",
        "cooking.jsonl history.jsonl test.jsonl",
        "cooking.jsonl testing.jsonl training.jsonl",
        "corpus.jsonl dev.jsonl",
        "corpus.txt my_test.txt",
        "web.jsonl web-dev.jsonl",
        "train.jsonl web-dev.jsonl",
        "a/0.jsonl b/0.jsonl eval/0.jsonl",
    ],
)
def test_a_name_that_may_be_a_split_or_a_topic_is_refused(tmp_path, names):
    write(tmp_path, names)
    for find in (find_splits, find_files):
        with pytest.raises(UserError, match=r"Cannot tell whether .* split"):
            find([tmp_path], Reader())
    assert len(find_splits([tmp_path], Reader(has_splits=False)).train) == len(names.split())


def test_code_and_the_folders_above_a_corpus_name_no_splits(tmp_path):
    write(tmp_path, "src/eval.py src/model.py src/test_model.py src/train.py src/test/a.py")
    write(tmp_path, "dev/corpus/0.jsonl test/more/0.jsonl")
    assert len(find_splits([tmp_path / "src/**/*.py"], Reader()).train) == 5
    assert len(find_splits([tmp_path / "dev/corpus", tmp_path / "src/model.py"], Reader()).train) == 2
    assert len(find_splits([tmp_path / "test/more", tmp_path / "dev/corpus"], Reader()).train) == 2


def test_held_out_splits_alone_are_not_trained_on(tmp_path):
    write(tmp_path, "validation.jsonl test.jsonl")
    with pytest.raises(UserError, match="nothing to train on"):
        find_splits([tmp_path], Reader())


@given(
    st.sets(st.sampled_from(["a", "b", "web-dev", "dog-training", "train-0", "val-0", "test-0"]), min_size=1)
)
def test_no_file_is_lost_and_no_split_is_trained_on(tmp_path_factory, stems):
    write(folder := tmp_path_factory.mktemp("set"), " ".join(f"{stem}.jsonl" for stem in stems))
    try:
        train, validation, test = ({file.stem for file in files} for files in find_splits([folder], Reader()))
    except UserError:
        assert stems & {"train-0", "val-0", "test-0"}
        return
    others = stems - {"val-0", "test-0"}
    assert (train, validation) == ((others, stems & {"val-0"}) if others else (stems, set()))
    assert test == stems - train - validation


def test_other_files_with_wikitexts_extensions_stay_out_of_a_folder(tmp_path):
    write(tmp_path, "book.txt photo.raw Grammar.tokens")
    assert find_splits([tmp_path], Reader()) == ([tmp_path / "book.txt"], [], [])


def test_a_card_and_a_catalogue_are_not_books(tmp_path):
    write(tmp_path, "a.txt b.csv")
    write(tmp_path, "catalogue.csv", "id,title\n1,a\n")
    write(tmp_path, "state.json", '{"text": "a topic"}')
    assert [file.name for file in find_splits([tmp_path], Reader()).train] == ["a.txt", "b.csv", "state.json"]
    write(tmp_path, "cards/a.txt cards/README.md", "---\nlicense: mit\n---\n")
    assert find_splits([tmp_path / "cards"], Reader()).train == [tmp_path / "cards/a.txt"]


def test_notes_beside_a_card_are_left_out_and_do_not_hide_its_splits(tmp_path):
    write(tmp_path, "data/train.txt data/test.txt README_zh-CN.md docs/USAGE.md requirements.txt stats.json")
    write(tmp_path, "README.md", "---\nlicense: mit\n---\n")
    assert find_splits([tmp_path], Reader()) == (
        [tmp_path / "data/train.txt"],
        [],
        [tmp_path / "data/test.txt"],
    )


@pytest.mark.parametrize("name", ["train.csv", "sheet.csv"])
def test_a_table_without_the_column_is_not_left_out(yalm, tmp_path, name):
    write(tmp_path, f"in/about.txt in/{name}", "body\nwords\n")
    assert (
        "--field"
        in yalm("prepare", tmp_path / "in", "--tokenizer=bytes", "--out", tmp_path / "out", code=1).err
    )


def test_a_table_without_quoting_keeps_its_quotation_marks(yalm, tmp_path):
    texts = ['"Stop," she said.', '"It begins here', "plain", 'and ends here."']
    write(tmp_path, "in/train.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    write(tmp_path, "in/dev.tsv", 'text\n"')
    assert prepared(yalm, tmp_path / "out", tmp_path / "in", "--no-quotes")[:2] == (texts, ['"'])


def test_subsets_that_are_read_together_are_named(yalm, tmp_path):
    write(tmp_path, "c4/en/train.txt c4/en.noblocklist/train.txt", " ".join(map(str, range(300))))
    said = prepared(yalm, tmp_path / "out", tmp_path / "c4")[2]
    assert "2 files from 2 folders" in said
    assert "en.noblocklist" in said


def test_evaluation_takes_one_split_of_each_data_set(tmp_path):
    write(tmp_path, "a/train.jsonl a/val.jsonl a/test.jsonl b/0.jsonl b/test.jsonl c/0.jsonl")

    def names(*arguments):
        return [
            str(file.relative_to(tmp_path)) for file in find_files(sorted(tmp_path.iterdir()), *arguments)
        ]

    assert names() == ["a/val.jsonl", "b/test.jsonl", "c/0.jsonl"]
    assert names(Reader(), "train") == ["a/train.jsonl", "b/0.jsonl", "c/0.jsonl"]
    assert len(names(Reader(has_splits=False))) == 6
    with pytest.raises(UserError, match="Choose test or train or validation"):
        names(Reader(), "dev")
    with pytest.raises(UserError, match="has no split 'test'"):
        find_files([tmp_path / "a/train.*"], Reader(), "test")


def test_evaluation_drops_no_named_file_on_a_guess(tmp_path):
    write(tmp_path, "book.txt test.jsonl lambada_test.jsonl ptb.valid.txt web-dev.jsonl")
    for names in ("lambada_test.jsonl ptb.valid.txt", "book.txt web-dev.jsonl"):
        assert find_files(files := [tmp_path / name for name in names.split()]) == files
    with pytest.raises(UserError, match=r"book\.txt is the training split"):
        find_files([tmp_path / "book.txt", tmp_path / "test.jsonl"])


@pytest.mark.parametrize("split", ["validation", "test"])
def test_evaluation_takes_one_split_of_a_data_set_with_no_training_text(tmp_path, split):
    write(tmp_path, "validation.jsonl test.jsonl")
    assert find_files([tmp_path], split=split) == [tmp_path / f"{split}.jsonl"]


def test_empty_and_missing_shards_may_be_allowed(yalm, tmp_path):
    write(tmp_path, "in/a-0-of-9.txt", " ".join(map(str, range(300))))
    write(tmp_path, "in/a-2-of-9.txt in/b.parquet", "")
    write(tmp_path, "in/blank.jsonl", "\n")
    (tmp_path / "in/c.jsonl.gz").write_bytes(gzip.compress(b""))
    command = "prepare", tmp_path / "in", "--tokenizer=bytes", "--out", tmp_path / "refused"
    assert "--allow-missing" in yalm(*command, code=1).err
    assert prepared(yalm, tmp_path / "out", tmp_path / "in", "--allow-missing")[0][0].startswith("0 1 2")
    (tmp_path / "in/c.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}')[:12])
    assert "Check that the file is whole" in " ".join(yalm(*command, "--allow-missing", code=1).err.split())


def test_without_splits_all_data_is_trained_on_and_one_file_is_always_read(yalm, tmp_path):
    write(tmp_path, "in/README.md in/test.jsonl in/train.jsonl")
    files = [tmp_path / "in" / name for name in ("README.md", "test.jsonl", "train.jsonl")]
    assert find_splits([tmp_path / "in"], Reader(has_splits=False)) == (files[1:], [], [])
    write(tmp_path, "in/train.jsonl", json.dumps({"text": " ".join(map(str, range(300)))}))
    write(tmp_path, "in/test.jsonl", json.dumps({"text": "exam"}))
    assert "exam" in prepared(yalm, tmp_path / "out", tmp_path / "in", "--no-splits")[0]
    for file in files:
        assert find_splits([file], Reader()) == ([file], [], [])


def test_what_the_datasets_library_writes(yalm, tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in TEXTS.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "arrow", num_shards=dict.fromkeys(TEXTS, 2))
    datasets.load_from_disk(tmp_path / "arrow").map(lambda row: {"text": "a cache beside the data"})
    for name, split in splits.items():
        split.to_parquet(tmp_path / f"parquet/data/{name}-00000-of-00001.parquet")
        split.to_csv(tmp_path / f"tsv/{name}.tsv", sep="\t")
    for kind in ("arrow", "parquet", "tsv"):
        train, validation, said = prepared(yalm, tmp_path / f"{kind}-tokens", tmp_path / kind)
        assert (train, validation) == (TEXTS["train"], TEXTS["validation"])
        assert "Leaving out the test split" in said


def test_shards_keep_a_given_validation_split_and_its_copies_out_of_training(yalm, tmp_path):
    for name, texts in {"train": ["a", "both", "b", "both"], "validation": ["both", "c"]}.items():
        write(tmp_path, f"in/{name}.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts))
    yalm("prepare", tmp_path / "in", "--tokenizer=bytes", "--out", tmp_path / "out", "--shard=1/2")
    train, validation, said = prepared(yalm, tmp_path / "out", tmp_path / "in", "--shard=0/2")
    assert (train, validation) == (["a", "b"], ["both", "c"])
    assert [one.documents for one in TokenStore(tmp_path / "out").summaries.values()] == [2, 2]
    assert "2 training document(s)" in said


def test_a_separator_may_be_typed_with_escapes(yalm, tmp_path):
    write(tmp_path, "in/train.txt in/valid.txt", "one\r\n\r\ntwo\r\nlines\r\n\r\n\r\n")
    write(tmp_path, "in/valid.txt", "three")
    train, validation, _ = prepared(yalm, tmp_path / "out", tmp_path / "in", r"--separator=\n\n")
    assert (train, validation) == (["one\n", "two\nlines\n"], ["three\n"])


@pytest.mark.parametrize("name", ["b.txt", "b.jsonl", "b.csv", "b.gz", "valid.jsonl", "part-00001", "xab"])
def test_an_empty_shard_among_good_ones_is_refused(yalm, tmp_path, name):
    write(tmp_path, "in/a.jsonl", '{"text": "a"}\n{"text": "b"}\n')
    write(tmp_path, f"in/{name}", "")
    said = yalm("prepare", tmp_path / "in/*", "--tokenizer=bytes", "--out", tmp_path / "out", code=1).err
    assert f"{name} is empty, as a failed download is" in " ".join(said.split())
    assert [file.name for file in tmp_path.iterdir()] == ["in"]
    reader = Reader(allow_missing=True)
    assert list(reader.texts(find_splits([tmp_path / "in/*"], reader).train)) == ["a", "b"]


def test_an_empty_source_file_is_no_failed_download(tmp_path):
    write(tmp_path, "__init__.py", "")
    write(tmp_path, "main.py")
    assert find_splits([tmp_path / "*.py"], Reader()).train == [tmp_path / "main.py"]


@pytest.mark.parametrize(
    ("name", "patterns", "message"),
    [
        ("part-1-of-4.jsonl.part", ". * *.jsonl", "is unfinished"),
        ("travel.jsonl.crdownload", ". * *.jsonl", "is unfinished"),
        ("part-3-of-4.jsonl", ". * *.jsonl", "part-2-of-4.jsonl is missing"),
        *[(name, ".", "Cannot tell how to read") for name in ("part-2", "more.jsonl.lz4", "more.xlsx")],
    ],
)
def test_a_shard_that_cannot_be_read_is_refused(tmp_path, name, patterns, message):
    write(tmp_path, "part-0-of-4.jsonl part-1-of-4.jsonl cover.png load.py part-0-of-4.jsonl.md5")
    assert len(find_splits([tmp_path], Reader()).train) == 2
    write(tmp_path, name)
    for pattern in patterns.split():
        for find in (find_splits, find_files):
            with pytest.raises(UserError, match=message):
                find([tmp_path / pattern], Reader())


def test_a_link_to_nothing_and_a_folder_of_code_are_refused(tmp_path):
    write(tmp_path, "in/a.jsonl code/README.md " + " ".join(f"code/{n}.py" for n in range(6)))
    (tmp_path / "in/b.jsonl").symlink_to(tmp_path / "gone")
    for folder, message in {"in": "a link to nothing", "code": "Cannot tell how to read"}.items():
        with pytest.raises(UserError, match=message):
            find_splits([tmp_path / folder], Reader())
