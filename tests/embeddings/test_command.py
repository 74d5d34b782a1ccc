import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from llama_actors.cli.embed import Format, read_lines
from tests.embeddings.encoders import WIDTH, mixed_texts

LONG = "babe " * 600


def records(output):
    return [json.loads(line) for line in output.splitlines()]


def texts_in(path, content, kind=None, field=None, encoding="utf-8"):
    path.write_bytes(content)
    return [line.text for line in read_lines(path, kind, field, encoding)]


def test_each_line_has_its_row_in_both_outputs(embed):
    lines = ["", *("" if index % 7 == 0 else text for index, text in enumerate(mixed_texts(700, 5))), " ", ""]
    content = "".join(f"{line}\n" for line in lines)
    written = records(embed(content).stdout)
    embed(content, "-o", "out.npy")
    rows = np.load("out.npy")
    assert [record["line"] for record in written] == list(range(1, len(lines) + 1))
    assert [record["embedding"] is None for record in written] == [not line.strip() for line in lines]
    np.testing.assert_allclose(rows, [record["embedding"] or [0] * WIDTH for record in written], atol=2e-3)
    np.testing.assert_allclose(rows[-3], records(embed(lines[-3]).stdout)[0]["embedding"], atol=2e-3)


def test_an_empty_file_gives_no_rows(embed):
    embed("", "-o", "out.npy", "--dimensions", "4")
    assert np.load("out.npy").shape == (0, 4)


def test_ids_and_truncation_are_reported(embed):
    content = f'{{"id": "a", "body": "babe"}}\n\n{{"id": 0, "body": "{LONG}"}}\n'
    result = embed(content, "--field", "body", "--truncate", "--pooling", "cls")
    found = [(record.get("id"), record.get("truncated")) for record in records(result.stdout)]
    assert found == [("a", None), (None, None), (0, True)]
    assert "lines truncated: 1 (3)" in result.stderr


def test_a_failure_names_the_line_and_leaves_the_old_output(embed, tmp_path):
    (tmp_path / "out.npy").write_text("old")
    with pytest.raises(ValueError, match=r"line 1201 has 602 tokens.*--truncate"):
        embed("babe\n\n" * 600 + LONG, "-o", "out.npy")
    assert (tmp_path / "out.npy").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.txt", "out.npy"]


@pytest.mark.parametrize(
    ("output", "message"),
    [("out.csv", "must end in"), ("in.jsonl", "is the input"), ("nowhere/out.npy", "cannot write")],
)
def test_a_bad_output_is_refused(embed, output, message):
    with pytest.raises(ValueError, match=message):
        embed('"babe"', "-o", output, name="in.jsonl")


def test_a_terminated_command_leaves_no_file(encoder, tmp_path):
    command = [sys.executable, "-m", "llama_actors.cli", "embed", encoder, "-", "-o", tmp_path / "out.npy"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"babe\n" * 50_000)  # More than a pipe holds, so the command is under way.
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == []


def test_the_command_works_in_a_pipe_and_is_quiet(encoder):
    command = [sys.executable, "-m", "llama_actors.cli", "embed", encoder, "-"]
    result = subprocess.run(command, input=b"babe\nbibe\n", capture_output=True, check=True)
    assert ([record["line"] for record in records(result.stdout)], result.stderr) == ([1, 2], b"")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", b"\xef\xbb\xbfone\r\n\r\n\xef\xbb\xbftwo\rthree", ["one", "", "two", "three"]),
        ("a.txt", "a\u2028b\x0cc\x85d\n".encode(), ["a\u2028b\x0cc\x85d"]),
        ("a.txt", " cafe\u0301 \t".encode(), ["café"]),
        ("a.JSONL", b'{"text": "a\\nb", "x": NaN}\n \n"c"\n{"text": null}', ["a\nb", "", "c", ""]),
    ],
)
def test_files_are_read_as_people_save_them(tmp_path, name, content, expected):
    assert texts_in(tmp_path / name, content) == expected


def test_options_settle_what_a_file_leaves_open(tmp_path):
    path = tmp_path / "a.txt"
    assert texts_in(path, "café\r\n".encode("utf-16"), encoding="utf-16") == ["café"]
    assert texts_in(path, b'{"text": "a"}', Format.JSONL) == ["a"]
    assert texts_in(path, b'{"text": "a"}', Format.TEXT) == ['{"text": "a"}']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("cp1252"), "not utf-8 text.*--encoding"),
        ("a.txt", "one".encode("utf-16-le"), "line 1: .*NUL.*--encoding"),
        ("a.txt", b'\n{"text": "a"}', "line 2: .*--format"),
        ("a.txt", b"a" * 9_000_000, "line 1: .*longer than the limit"),
        ("a.jsonl", b'"a"\n{"body": "a"}', "line 2: .*--field .*'body'"),
        ("a.jsonl", b'{"text": 7}', "must be a string or null, not 7"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1: .*lone surrogate"),
        ("a.jsonl", b"[" * 200_000, "nested too deeply"),
        ("a.json", b'[\n"a"\n]', "turns an array into lines"),
        ("a.json", b'{\n"text": "a"\n}', "one whole value on each line"),
        ("a.json", b'["a"]', "turns an array into lines"),
    ],
    ids=range(11),
)
def test_what_cannot_be_read_is_refused_with_the_remedy(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        texts_in(tmp_path / name, content)
