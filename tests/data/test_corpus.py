import hashlib
import socket

import pytest

from helpers.data import corpus
from helpers.errors import SettingError

TEXT = "To be, or not to be.\n" * 100


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A local file that plays the part of the download."""
    path = tmp_path / "source.txt"
    path.write_bytes(TEXT.encode())
    monkeypatch.setattr(corpus, "URL", path.as_uri())
    monkeypatch.setattr(corpus, "SHA256", hashlib.sha256(TEXT.encode()).hexdigest())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("FP8_COURSE_OFFLINE")
    monkeypatch.delenv("FP8_COURSE_TEXT", raising=False)
    return path


def test_it_is_downloaded_once(source, capsys):
    assert corpus.course_text().text == TEXT
    assert capsys.readouterr() == ("", "")
    source.unlink()
    again = corpus.course_text()
    assert (again.name, again.text) == ("Tiny Shakespeare", TEXT)


def test_a_damaged_cache_is_fetched_again(source, tmp_path):
    corpus.course_text()
    (tmp_path / "cache/fp8-course/tinyshakespeare.txt").write_text("To be")
    assert corpus.course_text().text == TEXT


def test_the_cache_serves_when_offline(source, monkeypatch):
    assert corpus.download() == TEXT.encode()
    monkeypatch.setenv("FP8_COURSE_OFFLINE", "1")
    assert corpus.course_text().text == TEXT


def test_a_cache_that_cannot_be_written_costs_only_the_cache(source, tmp_path, capsys):
    (tmp_path / "cache").touch()
    assert corpus.course_text().text == TEXT
    printed = capsys.readouterr().out
    assert "could not be cached" in printed and "not downloaded" not in printed


def test_a_server_that_never_answers_is_given_up_on(source, monkeypatch, capsys):
    monkeypatch.setattr(corpus, "TIMEOUT_S", 0.15)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setattr(corpus, "URL", f"http://127.0.0.1:{server.getsockname()[1]}/")
        assert corpus.course_text().name == "Python's documentation"
    assert "timed out" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["checksum", "missing", "offline"])
def test_the_stand_in_announces_itself(source, monkeypatch, capsys, fault):
    if fault == "checksum":
        source.write_text("a captive portal")
    elif fault == "missing":
        source.unlink()
    else:
        monkeypatch.setenv("FP8_COURSE_OFFLINE", "1")
    data = corpus.course_text()
    assert data.name == "Python's documentation" and len(data.text) > 100_000
    assert "was not downloaded" in capsys.readouterr().out


def test_a_local_file_is_named_for_what_it_holds(source, monkeypatch):
    monkeypatch.setenv("FP8_COURSE_TEXT", str(source))
    assert corpus.course_text().name == "Tiny Shakespeare"
    source.write_text("Something else.\n" * 100)
    assert corpus.course_text().name == "source.txt"
    source.unlink()
    with pytest.raises(SettingError, match="source.txt"):
        corpus.course_text()
