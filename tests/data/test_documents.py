"""Files as people save them."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import random
import struct
import tarfile
import zipfile
from unittest import mock

import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from yalm_jax.data.prepare import decoding, documents, json_values
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.data.prepare.files import find_files
from yalm_jax.errors import UserError

pytestmark = pytest.mark.quick

TEXTS = ["Война и мир\nтом первый", "two\u2028lines\x85here", "  spaced\ttext  "]
RECORDS = [{"id": 1, "text": text} for text in TEXTS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def read(file, **options):
    return list(Reader(**options).texts([file]))


def read_any(file, **options):
    """Reads a file that may hold no text."""
    return read(file, skip_bad=True, **options)


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), content := io.BytesIO(), row_group_size=2)
    return content.getvalue()


def arrow(opener=pyarrow.ipc.new_stream, **columns):
    table = pyarrow.table(columns)
    with opener(content := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return content.getvalue()


def table(texts=TEXTS, header=("id", "text"), **dialect):
    csv.writer(content := io.StringIO(), **dialect).writerows([header, *enumerate(texts)])
    return content.getvalue()


def archive(kind):
    if kind == "zip":
        with zipfile.ZipFile(content := io.BytesIO(), "w") as file:
            file.writestr("a.txt", "text")
    else:
        with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as file:
            file.addfile(tarfile.TarInfo("a.txt"))
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", LINES.encode("utf-8-sig")),
        ("a.json", LINES.encode("utf-16")),
        ("a.json", json.dumps(RECORDS).encode()),
        ("a.JSON", json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16")),
        ("a.json", "".join(json.dumps(record, indent=1) for record in RECORDS).encode()),
        ("a.jsonl.xz", lzma.compress(LINES.encode()[:30]) + lzma.compress(LINES.encode()[30:])),
        ("a.jsonl.zst", zstandard.compress(LINES.encode()[:30]) + zstandard.compress(LINES.encode()[30:])),
        ("part-00000.gz", gzip.compress(LINES.encode())),
        ("a.jsonl.1", LINES.encode()),
        ("a.parquet", parquet(text=[text.encode() for text in TEXTS])),
        ("a.jsonl.bz2", bz2.compress(LINES.encode())),
        ("a.PARQUET", parquet(Text=TEXTS, id=[1, 2, 3])),
        ("a.jsonl", LINES.replace("}\n", "}\r\n \r\n").rstrip().encode()),
        ("a.jsonl", LINES.replace('"text"', '"Text"').encode()),
        (
            "a b [1].jsonl.GZ",
            b"".join(gzip.compress(line.encode("utf-8-sig") + b"\n") for line in LINES.split("\n")),
        ),
        (
            "a.jsonl.xz",
            (lzma.compress(b"") + bytes(8)).join(lzma.compress(x) for x in (b" ", LINES.encode(), b"")),
        ),
        ("a.jsonl.bz2", b"".join(map(bz2.compress, (b"", LINES.encode()[:30], b"", LINES.encode()[30:])))),
        ("a.csv", table().encode()),
        ("a.CSV", ("\n" + table(header=("ID", "Text ")) + "\r\n \r\n,\r\n").encode("utf-8-sig")),
        ("a.tsv.gz", gzip.compress(table(delimiter="\t").rstrip().encode("utf-16"))),
        ("a.arrow", arrow(id=[1, 2, 3], text=TEXTS)),
        ("a.arrow", arrow(pyarrow.ipc.new_file, Text=TEXTS)),
        ("a.pq", parquet(text=TEXTS)),
    ],
    ids=range(24),
)
def test_records_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == read(tmp_path / name, encoding="cp1251") == TEXTS


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\r")]
)
def test_text_as_people_save_it(tmp_path, encoding, newline):
    for ending in ("", "\n", "\n \n\n"):
        (tmp_path / "a.txt").write_text(TEXTS[0] + ending, encoding, newline=newline)
        assert read(tmp_path / "a.txt") == [TEXTS[0] + "\n"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "fine\nмир".encode("cp1251"), "a.txt, line 2 is not UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "a.txt, line 1 is not UTF-8"),
        ("a.txt", b" \n", "holds no text"),
        (
            "a.jsonl",
            '{"text": "a"}\n{"text": "мир"}'.encode("koi8-r"),
            "line 2 is not UTF-8 text. Name the file's encoding, such as --encoding",
        ),
        ("a.jsonl.zst", zstandard.compress(LINES.encode())[:-3], "Check that the file is whole"),
        ("a.jsonl.xz", lzma.compress(LINES.encode())[:-3], "Check that the file is whole"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "a.json, line 2 is not JSON (it ends too early)"),
        ("a.json", b'[\n{"text": "a"},\n3\n]', "a.json, line 3 is not an object"),
        ("a.parquet", parquet(text=TEXTS)[:-5], "as Parquet"),
        ("a.parquet", parquet(text=["a", None]), "a.parquet, row 2"),
        ("a.parquet", parquet(text=[b"a", "мир".encode("cp1251")]), "row 2 is not UTF-8 text. Name the"),
        ("a.parquet", parquet(body=["a"]), "its fields are: body"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', "its fields are: body. Choose one with --field"),
        ("a.jsonl", b'{"text": null}', "is not a string"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", b"[" * 100_000, "nests too deep"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "Check that the file is whole"),
        (
            "a.jsonl",
            b'{"text": [{"role": "user", "content": "a"}]}',
            "role, content. Choose one with --field text.",
        ),
        ("a.csv", table(header=("id", "body"), delimiter=";").encode(), "its fields are: id, body"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "line 1, with 2 cell(s), or line 3, with 3"),
        ("a.csv", b"id,text\n1,a\n2,\xff,c\n", "line 1, with 2 cell(s), or line 3, with 3"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: unexpected end of data. Close each quote"),
        ("a.csv", b'text,id\n"a,1\nb,2\n', "line 2: unexpected end of data. Close each quote"),
        ("a.csv", "text\na\nмир".encode("cp1251"), "a.csv, line 3 is not UTF-8"),
        ("a.csv.gz", gzip.compress(table(TEXTS * 5000).encode())[:-9], "Check that the file is whole"),
        ("a.arrow", arrow(text=TEXTS)[:-20], "as Arrow"),
        *[(name, POINTER, "is a Git LFS pointer") for name in ("a.txt", "a.jsonl.zst", "a.parquet", "a.csv")],
        *[(name, b"", "is empty, as a failed download is") for name in ("a.txt.gz", "a.arrow")],
        ("a.txt.gz", gzip.compress(b""), "is empty, as a failed download is"),
        ("a.txt", b"WARC/1.0\r\nWARC-Type: warcinfo\r\n", "is a web archive"),
        ("a.txt", b"one\0two", "holds a NUL"),
        ("a.csv", b"id,text\n1,\n", "a.csv holds no text"),
        ("a.json", b"[]", "a.json holds no text"),
        ("a.zip", archive("zip"), "is a zip archive"),
        ("a.tar.gz", archive("tar"), "is a tar archive"),
        ("shard", parquet(text=TEXTS), "is a Parquet file"),
        ("shard", arrow(text=TEXTS), "is an Arrow file"),
        ("a.txt", random.Random(0).randbytes(999), "is a binary file"),
    ],
    ids=range(43),
)
def test_bad_input_is_named_and_leaves_no_store(yalm, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert (
        message
        in yalm("prepare", tmp_path / name, "--out", tmp_path / "out", "--tokenizer=bytes", code=1).err
    )
    assert [file.name for file in tmp_path.iterdir()] == [name]


@given(st.binary(max_size=40) | st.text('{}[]":,textn\\u0\n', max_size=30).map(str.encode))
def test_any_bytes_are_read_or_refused_in_words(tmp_path_factory, content):
    file = tmp_path_factory.getbasetemp() / "fuzz.jsonl"
    file.write_bytes(content)
    with contextlib.suppress(UserError):
        assert all(text.encode() for text in read(file))


@given(st.lists(st.text(), max_size=5), st.sampled_from([None, 1]), st.integers(3, 9))
def test_an_array_reads_the_same_however_it_is_chunked(tmp_path_factory, texts, indent, chunk):
    file = tmp_path_factory.getbasetemp() / "array.json"
    file.write_text(
        json.dumps([{"n": [-1.5e-7, None, False], "text": text} for text in texts], indent=indent)
    )
    with mock.patch.object(json_values, "CHUNK_CHARS", chunk):
        assert read_any(file) == [text for text in texts if text.strip()]


@given(st.text("ab \n\tя", max_size=30), st.integers(1, 5))
def test_a_text_reads_the_same_however_it_is_chunked(tmp_path_factory, text, chunk):
    (file := tmp_path_factory.getbasetemp() / "chunked.txt").write_text(text)
    with mock.patch.object(documents, "CHUNK_CHARS", chunk):
        lines = itertools.dropwhile(str.isspace, text.splitlines(keepends=True))
        assert read_any(file) == ["".join(lines).rstrip() + "\n"] * bool(text.strip())


@given(st.text("ab \n", max_size=30), st.sampled_from(["a", "aa", "aba", "\n\n"]), st.integers(1, 5))
def test_a_text_splits_as_a_string_does(tmp_path_factory, text, separator, chunk):
    (file := tmp_path_factory.getbasetemp() / "split.txt").write_text(text)
    parts = [itertools.dropwhile(str.isspace, part.splitlines(True)) for part in text.split(separator)]
    with mock.patch.object(documents, "CHUNK_CHARS", chunk):
        assert read_any(file, separator=separator) == [x.rstrip() + "\n" for x in map("".join, parts) if x]


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstandard.compress])
def test_no_damage_to_a_later_member_loses_it_in_silence(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(decoding, "READ_BYTES", 7)
    first, second, file = compress(b"one "), compress(b"two"), tmp_path / "a.txt"
    file.write_bytes(first + second)
    assert read(file) == ["one two\n"]
    for place in range(1, len(second)):
        file.write_bytes(first + second[:place])
        with pytest.raises(UserError, match="Check that the file is whole"):
            read(file)
        file.write_bytes(first + second[: place - 1] + bytes([second[place - 1] ^ 1]) + second[place:])
        with contextlib.suppress(UserError):  # zstd need not have a checksum
            assert len(read(file)[0]) == len("one two\n")


@pytest.mark.parametrize("encoding", [None, "utf-16-le", "cp1251"])
@pytest.mark.parametrize("name", ["train.bin", "train.tokens"])
def test_no_encoding_makes_text_of_token_ids(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(struct.pack("<4000H", *random.Random(0).choices(range(1, 50257), k=4000)))
    with pytest.raises(UserError, match="is a binary file"):
        read(tmp_path / name, encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "gbk"])
def test_text_without_a_mark_is_not_called_binary(tmp_path, encoding):
    (file := tmp_path / "a.txt").write_text(text := "Война и мир, 战争与和平\n" * 500, encoding)
    assert read(file, encoding=encoding) == [text]
    with pytest.raises(UserError, match="--encoding"):
        read(file)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".arrow"])
def test_nested_fields(tmp_path, suffix):
    row = {"doc": {"Text": "inner"}, "a.b": "dotted", "a": {"b": "no"}, "chat": [{"say": "x"}, {"say": "y"}]}
    write = {".parquet": parquet, ".arrow": arrow}.get(suffix)
    content = write(**{key: [value] for key, value in row.items()}) if write else json.dumps(row).encode()
    (file := tmp_path / f"a{suffix}").write_bytes(content)
    for field, text in {"doc.text": "inner", "a.b": "dotted", "chat.say": "x\n\ny"}.items():
        assert read(file, field=field) == [text]
    with pytest.raises(UserError, match=r"no field 'doc\.body'; its fields are: Text"):
        read(file, field="doc.body")


def test_records_in_a_text_file_are_records_but_a_sample_at_its_top_is_text(tmp_path):
    (file := tmp_path / "a.txt").write_text(LINES)
    assert read(file) == TEXTS
    file.write_text(article := '{"text": "a"}\nThat is what a record looks like.\n')
    assert read(file) == [article]


@given(
    st.lists(st.sampled_from(["One.", '"Two," she said.', "три\n\nlines", '"Four."', "a < b"]), max_size=5),
    st.sampled_from(
        ["\n<|endoftext|>\n", "<|endoftext|>", "<|end_of_text|>\n", "\n</s>\n", " <|endoftext|> "]
    ),
    st.integers(1, 60),
)
def test_an_end_tokens_name_between_stories_ends_a_document(tmp_path_factory, stories, between, chunk):
    (file := tmp_path_factory.getbasetemp() / "stories.txt").write_text(between.join(["Zero.", *stories, ""]))
    with mock.patch.object(documents, "CHUNK_CHARS", chunk):
        assert [text.strip() for text in read(file)] == ["Zero.", *stories]


def test_an_end_tokens_name_that_is_spoken_of_stays(tmp_path):
    for name, text in {
        "a.md": 'Set `<|endoftext|>` or eos="<|endoftext|>".\n',
        "a.py": "# <|endoftext|>\n",
    }.items():
        (tmp_path / name).write_text(text)
        assert read(tmp_path / name) == [text]
    texts = ["a<|endoftext|>", "b.\n<|endoftext|>\nc", "the <|endoftext|> token"]
    (file := tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    assert read(file) == ["a", "b.\n", "\nc", texts[2]]


def test_a_given_encoding_leaves_the_utf_8_files_alone(tmp_path):
    for encoding in ("cp1251", "utf-8", "utf-16"):
        (tmp_path / "a.txt").write_text(TEXTS[0], encoding)
        assert read(tmp_path / "a.txt", encoding="cp1251") == [TEXTS[0] + "\n"]


def test_utf_8_is_known_after_any_amount_of_ascii_and_despite_a_damaged_byte(tmp_path):
    (file := tmp_path / "a.txt.zst").write_bytes(
        zstandard.compress(b"a" * 200_000) + zstandard.compress(TEXTS[0].encode())
    )
    assert read(file, encoding="cp1251") == ["a" * 200_000 + TEXTS[0] + "\n"]
    file.write_bytes(TEXTS[0].encode() + b"\xff")
    with pytest.raises(UserError, match="line 2 is not UTF-8"):
        read(file, encoding="cp1251")


def test_a_log_line_at_the_top_is_a_bad_record_and_not_an_array(tmp_path):
    (file := tmp_path / "a.jsonl").write_text("[INFO] start\n" + LINES)
    assert read(file, skip_bad=True) == TEXTS


def test_skipping_takes_a_broken_line_but_not_a_whole_other_encoding(tmp_path):
    (file := tmp_path / "a.jsonl").write_bytes(
        LINES.encode() + (other := '{"text": "мир"}\n'.encode("cp1251"))
    )
    reader = Reader(skip_bad=True)
    assert (list(reader.texts([file])), reader.skipped) == (TEXTS, 1)
    file.write_bytes(LINES.encode() + other * 50)
    with pytest.raises(UserError, match="--encoding"):
        read(file, skip_bad=True)


def test_a_name_with_brackets_is_a_name_and_anything_else_a_pattern(tmp_path):
    (tmp_path := tmp_path / "a [1]").joinpath("deep").mkdir(parents=True)
    (tmp_path / "SHA256SUMS").write_text("text")
    for name in (names := ["1.txt", "[1].txt", "deep/2.txt"]):
        (tmp_path / name).write_text("text")
    assert find_files([tmp_path / "[1].txt"]) == [tmp_path / "[1].txt"]
    for pattern in ("**/*.txt", "**"):
        assert find_files([f"{tmp_path}/{pattern}"]) == [tmp_path / name for name in names]


def test_a_folders_links_are_followed_and_a_file_is_read_once(tmp_path):
    for name in ("in/cover.png", "real/a.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("text")
    (tmp_path / "in/linked").symlink_to(tmp_path / "real")
    (tmp_path / "real/back").symlink_to(tmp_path / "in")
    assert find_files([tmp_path / "in", tmp_path / "real/a.txt"]) == [tmp_path / "in/linked/a.txt"]
