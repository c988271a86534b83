import codecs
import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import load_text
from helpers.errors import SettingError

LINES = {
    "english": "The cat sat on the mat.",
    "french": "« Où est l’œuf ? » — 5 €, déjà payé…",
    "russian": "Кошка сидит на ковре.",
    "arabic": "القطة على السجادة",
    "punjabi": "ਬਿੱਲੀ ਦਰੀ ਉੱਤੇ ਬੈਠੀ ਹੈ",
    "chinese": "一只猫说：“我坐在垫子上。”",
    "emoji": "🐈 on 𝔪𝔞𝔱",
}
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
ENGLISH = f"{LINES['english']}\n" * 50
REMEDY = "encoding=.*--encoding"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("my téxts") / "naïve 文本 (1).txt"

    def write_and_load(content, **options):
        path.write_bytes(content)
        return load_text(str(path), **options)

    return write_and_load


@pytest.mark.parametrize("script", LINES)
def test_every_way_of_saving_a_text_gives_the_same_tokens(load, script):
    text = f"{LINES[script]}\n" * 50
    for encoding in None, "utf-8", *WIDE:
        for mark in "", "\ufeff":
            for ending in "\n", "\r\n", "\r":
                content = (mark + text.replace("\n", ending)).encode(encoding or "utf-8")
                data = load(content, encoding=encoding)
                assert data.text == text, (encoding, mark, ending)
                assert bytes([*data.train.tolist(), *data.val.tolist()]) == text.encode()


@given(
    st.text(st.characters(exclude_categories=["Cc", "Cs"]), max_size=60),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_line_survives(load, line, encoding, ending):
    text = f"a line: {line}\n" * 80
    assert load(text.replace("\n", ending).encode(encoding)).text == text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", *WIDE])
@pytest.mark.parametrize("script", LINES)
def test_utf_16_and_32_are_refused_until_they_are_named(load, script, encoding):
    text = f"{LINES[script]}\n" * 50
    with pytest.raises(SettingError, match=f"{REMEDY}.*utf-16"):
        load(text.encode(encoding))
    assert load(text.encode(encoding), encoding=encoding).text == text


def test_the_byte_order_is_not_guessed(load):
    with pytest.raises(SettingError, match=f"not valid utf-16.*{REMEDY}.*utf-16-le"):
        load(ENGLISH.encode("utf-16-be"), encoding="utf-16")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_keeps_the_digest_that_format_1_runs_hold(load, encoding):
    data = load((f"{LINES['french']}\r\n" * 50).encode(encoding), encoding=encoding)
    assert data.digest == "b9b3a6aa7f3bec15ca539a1e216cc920bc26395507cabf49b53a0e84bc1f428a"


KINDS = {
    "source code": Path(json.__file__).read_text("utf-8"),
    "json": json.dumps([{"id": n, "share": n / 7} for n in range(99)]),
    "table": "| a | b |\n|---|---|\n" + "| 1.5 | $2 |\n" * 99,
    "boxes": "┌──┬──┐\n│a │b │\n└──┴──┘\n" * 50,
    "art": " /\\_/\\ ~*~\n( o.o )#@!\n > ^ <\n" * 50,
    "coloured log": "\x1b[32m10:00:00 INFO\x1b[0m started pid=12\n" * 50,
    "coloured banner": "\x1b[1m" + "#" * 200 + "\n" + ENGLISH,
    "soft hyphens": "a line: 4\xad\n" * 80,
    "declaration": "# coding: utf-16-le\n" + ENGLISH,
    "late accent": ENGLISH * 100 + "é",
}


@pytest.mark.parametrize("kind", KINDS)
def test_text_that_is_not_prose_is_read_right(load, kind):
    assert load(KINDS[kind].encode()).text == KINDS[kind]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("script", LINES)
def test_utf_8_joined_to_utf_16_is_refused(load, script, encoding):
    for lines in 1, 50:
        narrow, wide = (f"{LINES[script]}\n" * lines).encode(), ENGLISH.encode(encoding)
        for content in narrow + wide, wide + narrow:
            with pytest.raises(SettingError, match=REMEDY):
                load(content)


def test_tabs_page_breaks_and_terminal_colours_are_text(load):
    text = "\x1b[1mname\x1b[0m\tvalue\f\n" * 50
    assert load(text.encode()).text == text


@pytest.mark.parametrize(("script", "encoding"), [("french", "cp1252"), ("russian", "cp1251")])
def test_a_code_page_is_refused_until_it_is_named(load, script, encoding):
    for text in ENGLISH + LINES[script], ENGLISH + LINES[script] + "\n":  # odd and even lengths
        with pytest.raises(ValueError, match=f"line 51 has the byte.*{REMEDY}.*cp1252"):
            load(text.encode(encoding))
        assert load(text.encode(encoding), encoding=encoding).text == text


def test_a_named_encoding_is_obeyed_and_strict(load):
    content = (ENGLISH + "é").encode()
    assert load(content, encoding="cp1252").text == ENGLISH + "Ã©"
    assert load(codecs.BOM_UTF8 + content, encoding="cp1252").text == f"ï»¿{ENGLISH}Ã©"
    with pytest.raises(SettingError, match=f"ascii.*0xC3.*{REMEDY}"):
        load(content, encoding="ascii")


BAD = {
    "empty": (b"", "empty"),
    "only a mark": (codecs.BOM_UTF8, "empty"),
    "blank": (b" \r\n" * 500, "blank"),
    "short": (b"x" * 99, r"too short: 99 bytes.*needs \d+"),
    "zeros": (bytes(5000), "binary"),
    "noise": (np.random.default_rng(0).bytes(200_000), "binary"),
    "token ids": (np.arange(5000, dtype=np.uint16).tobytes(), "binary"),
    "floats": (np.random.default_rng(0).random(5000, np.float32).tobytes(), "binary"),
    "gzip": (gzip.compress(ENGLISH.encode(), mtime=0), "binary.*gzip"),
    "pdf": (b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n" + ENGLISH.encode(), "binary.*PDF"),
    "stray NUL": (ENGLISH.encode() + b"\0a", "NUL.*line 51"),
    "early NUL": (b"a\0" + ENGLISH.encode(), "NUL.*line 1"),
    "late NUL": (ENGLISH.encode() * 100 + b"\0", "NUL.*line 5001"),
    "cut UTF-8": ((ENGLISH + "éé").encode()[:-1], "middle of a character"),
    "mixed": ((ENGLISH + "é\n").encode() + "é a".encode("cp1252"), "line 52.*mixes encodings"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_file_that_is_not_usable_text_is_refused_with_the_cause(load, case):
    content, cause = BAD[case]
    with pytest.raises(ValueError, match=cause):
        load(content)


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(load, encoding):
    with pytest.raises(ValueError, match="Unknown encoding"):
        load(ENGLISH.encode(), encoding=encoding)


def test_a_file_over_1_gib_is_refused_by_its_size_alone(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**30 + 1)  # sparse: had it been read, it would be called binary
    with pytest.raises(ValueError, match="too large.*1 GiB"):
        load_text(tmp_path / "huge")


def test_what_is_not_a_file_is_refused(tmp_path):
    causes = {tmp_path: "a folder", tmp_path / "missing": "Cannot read"}
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        causes[tmp_path / "pipe"] = "a pipe"
    for path, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            load_text(path)


@pytest.mark.parametrize("name", ["rows.jsonl", "ROWS.JSON", "rows.csv", "rows.txt"])
def test_a_file_of_records_is_read_as_it_is_and_says_so(tmp_path, capsys, name):
    rows = (json.dumps({"text": LINES["english"]}) + "\n") * 50
    (tmp_path / name).write_text(rows)
    assert load_text(tmp_path / name).text == rows
    assert ("read as plain text" in capsys.readouterr().out) == (name != "rows.txt")
