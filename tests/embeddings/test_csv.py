import numpy as np
import pytest

from llama_actors.cli.embed import Format, read_lines
from tests.embeddings.test_command import LONG, records

TEXTS = ["Hay, oats; water", 'She said "no".\nTwice.', "", "Café"]
CLEAN = 'id,body,stars\n1,"Hay, oats; water",5\n2,"She said ""no"".\nTwice.",1\n3,,2\n4,Café,3\n'
SEMICOLONS = 'id;body;stars\n1;"Hay, oats; water";4,5\n2;"She said ""no"".\nTwice.";1\n3;;2\n4;Café;3\n'
TABS = 'id\tbody\tstars\n1\tHay, oats; water\t5\n2\t"She said ""no"".\nTwice."\t1\n3\t\t2\n4\tCafé\t3\n'


@pytest.fixture
def read(tmp_path):
    def read(content, column="body", *, name="in.csv", kind=None, field=None):
        (tmp_path / name).write_bytes(content.encode())
        return list(read_lines(tmp_path / name, kind, field, "utf-8", column))

    return read


def test_only_the_named_column_is_embedded_and_rows_keep_their_lines_and_ids(embed):
    content = 'id,body\na,"babe,\nbibe"\n\nb,\nc,bobe\n'
    written = records(embed(content, "--column", "body", name="in.csv").stdout)
    expected = records(embed('"babe,\\nbibe"\n"bobe"', name="in.jsonl").stdout)
    assert [(record["line"], record["id"]) for record in written] == [(2, "a"), (5, "b"), (6, "c")]
    first, blank, last = (record["embedding"] for record in written)
    assert blank is None
    np.testing.assert_allclose([first, last], [record["embedding"] for record in expected], atol=2e-3)


def test_a_text_that_is_too_long_is_named_by_its_line_in_the_file(embed):
    with pytest.raises(ValueError, match="line 602 has 602 tokens"):
        embed("body\n" + '"babe\nbabe"\n' * 300 + LONG, "--column", "body", name="in.csv")


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param("\ufeff" + CLEAN.replace("\n", "\r\n"), id="windows"),
        pytest.param(CLEAN.replace("\n", "\r"), id="old mac"),
        pytest.param(SEMICOLONS, id="semicolons"),
        pytest.param("sep=;\n" + SEMICOLONS, id="sep line"),
        pytest.param(TABS, id="tabs"),
        pytest.param('Reviews, "spring",\n,,\n' + CLEAN, id="title"),
        pytest.param(CLEAN.replace("\n3", "\n,,\n\n3") + ",,\n,,\n", id="empty rows"),
        pytest.param(CLEAN.replace("id,body", " ID , Body\xa0"), id="loose header"),
        pytest.param(CLEAN.replace("1,", "1, ").replace(",3\n", ",3,,\n"), id="spaces and spare commas"),
        pytest.param(CLEAN.replace("3,,2", "3"), id="short row"),
        pytest.param(CLEAN.replace("\n3", "\n\ufeffid,body,stars\n3"), id="joined files"),
    ],
)
def test_a_table_is_read_as_spreadsheets_save_it(read, content):
    assert [(line.id, line.text) for line in read(content)] == list(zip("1234", TEXTS, strict=True))


def test_a_lone_column_keeps_its_delimiters_whether_or_not_they_are_quoted(read):
    assert [line.text for line in read('body\na, b\n"c, d"\ne; f\nbody\n')] == [
        "a, b",
        "c, d",
        "e; f",
        "body",
    ]


def test_the_name_or_the_options_say_that_a_file_is_a_table(read):
    expected = read(CLEAN)
    assert read(TABS, name="in.TSV") == read(TABS, name="in.txt") == expected
    assert read(CLEAN, None, field="body") == read(CLEAN, name="in.json", kind=Format.CSV) == expected
    assert read(CLEAN, None, kind=Format.TEXT)[0].text == "id,body,stars"


def test_case_tells_two_columns_apart_and_a_long_cell_is_no_obstacle(read):
    assert read(f"Body,body\na,{'b' * 200_000}\n")[0].text == "b" * 200_000


def test_a_file_with_no_rows_gives_none(read):
    assert read("") == read("id,body\n") == []


@pytest.mark.parametrize(
    ("content", "column", "message"),
    [
        (
            CLEAN,
            None,
            r"line 1: choose the column .*--column \(it has 'id', 'body', 'stars'\).*--format text",
        ),
        ("Reviews, spring\n" + SEMICOLONS, None, r"line 2: .*\(it has 'id', 'body', 'stars'\)"),
        ("text\none\ntwo, three\n", None, r"\(it has 'text'\)"),
        (CLEAN, "text", "there is no column 'text'.*'body'"),
        ("body,body\na,b\n", "body", "line 1: 2 columns are called 'body'"),
        ("Body\nid,body\n1,a\n", "body", "line 1: this or line 2 could be the header"),
        ("id,body\n1,a\n2,b, c\n", "body", "in.csv, line 3: it has 3 cells, and the header has 2.*quotes"),
        ('id,body\n1,a\n2,"b\n3,c\n', "body", "line 3: it is not CSV"),
        ('id,body\n1,"No" she said\n', "body", "line 2: it is not CSV.*quotes"),
        ("id,body\n1,a\0", "body", "line 2: .*NUL.*--encoding"),
    ],
)
def test_what_is_missing_or_ambiguous_is_refused_with_the_remedy(read, content, column, message):
    with pytest.raises(ValueError, match=message):
        read(content, column)
