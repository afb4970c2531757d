"""CSV and TSV as spreadsheets and scripts save them."""

import contextlib
import csv
import io

import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from yalm_jax.data.prepare import tables
from yalm_jax.data.prepare.documents import Reader
from yalm_jax.errors import UserError

pytestmark = pytest.mark.quick

PLAIN = "Nr;Text;Preis\n1;Grüße, Welt;1,5\n2;007;2\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    file = tmp_path_factory.mktemp("tables") / "a.csv"

    def run(content, **options):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(Reader(**options).texts([file]))

    return run


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(";", "\t").encode("utf-16"),
        PLAIN.replace(";", "|"),
        PLAIN.replace("Preis", "Preis, EUR"),
        PLAIN.replace("Preis", '"Preis\n(EUR)"'),
        PLAIN.replace("\n2", "\n;;\n\n\ufeffNr;Text;Preis\n2") + ";;\n",
        *(above + PLAIN for above in ("sep=;\n", "Export\n\n", "Export, Mai, 2026\n", '"Two\nlines"\n')),
        "Export 2026;;\nStand: Mai;;\n;;\n" + PLAIN,
        "sep=;\nid;text\n1;Grüße, Welt\n2;007\n",
        "sep=;\ntext\nGrüße, Welt\n007\n",
        "text\nGrüße, Welt\n007\n",
        'text\n"Grüße, Welt"\n007\n',
        'id\ttext\n1\t"Grüße, Welt"\n2\t007\n',
        '"id"\t"text"\n1\t"Grüße, Welt"\n2\t"007"\n',
    ],
)
def test_a_sheet_as_people_save_it(read, content):
    assert read(content) == ["Grüße, Welt", "007"]


@pytest.mark.parametrize("above", ["Text;;\n", "Format:;text\n\n", "Author:;me;you\n", "Ware;;Geld\n"])
def test_a_title_that_passes_for_the_header_is_refused(read, above):
    with pytest.raises(UserError, match="Remove any title rows"):
        read(above + PLAIN)


def unquoted(delimiter, texts):
    return f"id{delimiter}text\n" + "".join(
        f"{number}{delimiter}{text}\n" for number, text in enumerate(texts)
    )


STRAY = ['"Stop" she said.', '"It began', "plain", 'and ended" he said.']


@pytest.mark.parametrize(
    ("delimiter", "texts"),
    [
        ("\t", STRAY),
        ("\t", ["plain", '"Never closed', "plain"]),
        ("\t", ['He said "no".', "plain"]),
        (",", ["'Tis", "'quoted'", "#hash", "a; text; b", "text", "NA"]),
        (",", ["'one'", "'two'"]),
    ],
)
def test_marks_in_a_table_without_quoting_are_text(read, delimiter, texts):
    assert read(unquoted(delimiter, texts)) == texts


@pytest.mark.parametrize("before", [[], ["plain"] * 200], ids=["in the sample", "after it"])
@pytest.mark.parametrize(
    ("delimiter", "texts"),
    [
        *[(one, STRAY) for one in "\t;|,"],
        *[(one, ['"It began', "plain", 'and ended."']) for one in "\t;|"],
        ("\t", ['"A whole line of speech."', "plain"]),
        ("\t", ['"Yes, you."', 'He said "no".']),
    ],
)
def test_marks_are_kept_or_the_table_is_refused(read, monkeypatch, before, delimiter, texts):
    monkeypatch.setattr(tables, "SAMPLE_CHARS", 1000)
    content = unquoted(delimiter, before + texts)
    assert read(content, has_quotes=False) == before + texts
    assert read_or_refused(read, content) in (before + texts, None)


def read_or_refused(read, content):
    """The texts, or None after a refusal that names a fix."""
    try:
        return read(content)
    except UserError as error:
        if "--no-quotes" not in str(error):
            raise
        return None


@pytest.mark.parametrize("delimiter", "\t;,")
@pytest.mark.parametrize("plain", [0, 200])
def test_quoting_holds_wherever_the_sample_ends(read, monkeypatch, delimiter, plain):
    monkeypatch.setattr(tables, "SAMPLE_CHARS", 1000)
    texts = ["plain"] * plain + ['He said "no".' + "\nand more" * 30] * 9
    csv.writer(content := io.StringIO(), delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    assert read(content.getvalue()) == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("kind,body\ntext,hello\nimage,cat\n", "its fields are: kind, body"),
        (",kind,body\n0,text,hello\n1,image,cat\n", "its fields are: , kind, body"),
        ('id,body\n1,"a\n\ntext\nb"\n', "its fields are: id, body"),
        ("My export\ntext\na\n", "title rows"),
        ("id,text\n1,a\n2,text,b\n3,c,d\n", "the header may be line 1"),
        ('id,text\n1,"a, b"\n2,"Stop" she said\n', "--no-quotes"),
        ('id,text\n1,"a \\"b\\" c"\n', "line 2: .*Close each quote"),
        ('text\n"a\nb"\n"c\nd', "line 4: .*Close each quote"),
        ('id\ttext\n1\t"It began\n2\tand ended."\n', "line 2 has quotation marks that may be text"),
        ('id\ttext\n1\t"a ""b"" c"\n2\t"cut sh', "--no-quotes"),
        ("id;text\n1;a\n2;b;c\n", "or line 3, with 3"),
        ("1,a\n" * 60 + "2,text,b\n3,c,d\n", "too many rows above it"),
        ("id;text\n" + "1;a\n" * 70_000 + "2;b;c\n", "line 70002 has 3 cell"),
    ],
    ids=range(13),
)
def test_a_table_in_doubt_is_refused(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


@settings(max_examples=200)
@given(
    st.lists(st.text("я0NA ,;|'\"\t\n#", max_size=6), max_size=5),
    st.sampled_from("\t;|,"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.sampled_from([slice(1, 2), slice(0, 2), slice(1, 3), slice(0, 3)]),
)
def test_what_the_csv_module_wrote_is_never_misread(read, texts, delimiter, quoting, columns):
    rows = [("id", "text", "note"), *((number, text, text[::-1]) for number, text in enumerate(texts))]
    csv.writer(content := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        row[columns] for row in rows
    )
    with contextlib.suppress(UserError):
        assert read(content.getvalue()) == [text for text in texts if text.strip()]


def test_a_table_gives_back_what_arrow_wrote(read):
    texts = ['"Stop," she said.', "two\nlines", "plain"]
    pyarrow.csv.write_csv(pyarrow.table({"id": [1, 2, 3], "text": texts}), content := io.BytesIO())
    assert read(content.getvalue()) == texts


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["text", *"a1 ,;\t\n\"'\0\x1f"]), max_size=20).map("".join))
def test_any_table_is_read_or_refused_in_words(read, content):
    with contextlib.suppress(UserError):
        assert all(read(content))


def test_a_tables_limit_and_bad_rows(read, monkeypatch):
    content = f"id,text\n1,{'a' * 3_000_000}\n2\n3,b\n"
    assert list(map(len, read(content, skip_bad=True))) == [3_000_000, 1]
    monkeypatch.setattr(tables, "MAX_ROW_CHARS", 1000)
    with pytest.raises(UserError, match="line 2: a row exceeds 1,000 characters"):
        read(content)
