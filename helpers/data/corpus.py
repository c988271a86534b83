"""The course's real text: Tiny Shakespeare, from Andrej Karpathy's char-rnn."""

import hashlib
import http.client
import os
from dataclasses import replace
from pydoc_data.topics import topics
from urllib.request import urlopen

from helpers.data.batches import Data
from helpers.data.text import load_text
from helpers.errors import as_path

URL = "https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
NAME = "Tiny Shakespeare"
TIMEOUT_S = 15


def offline() -> bool:
    return os.environ.get("FP8_COURSE_OFFLINE", "0") not in ("", "0")


def is_shakespeare(content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == SHA256


def course_text() -> Data:
    """Tiny Shakespeare, downloaded once; or the file that FP8_COURSE_TEXT names.

    Where it cannot be had, or FP8_COURSE_OFFLINE is set and it is not cached, this says so and
    returns the language reference that ships with Python.
    """
    if path := os.environ.get("FP8_COURSE_TEXT"):
        data = load_text(path)
        return replace(data, name=NAME) if is_shakespeare(data.text.encode()) else data
    try:
        return Data.from_text(download().decode(), NAME)
    except (OSError, http.client.HTTPException) as error:
        print(f"{NAME} was not downloaded ({error}), so Python's own documentation stands in.")
        print("Set FP8_COURSE_TEXT to a local file to train on that instead.")
        return python_documentation()


def download() -> bytes:
    cache = as_path("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    file = cache / "fp8-course" / "tinyshakespeare.txt"
    if os.path.isfile(file) and is_shakespeare(content := file.read_bytes()):
        return content
    if offline():
        raise OSError("FP8_COURSE_OFFLINE is set")
    with urlopen(URL, timeout=TIMEOUT_S) as response:
        content = response.read()
    if not is_shakespeare(content):
        raise OSError("its checksum is wrong")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)  # if this is cut short, the next call downloads it again
    except OSError as error:
        print(f"{NAME} could not be cached ({error.strerror}). Set XDG_CACHE_HOME to keep it.")
    return content


def python_documentation() -> Data:
    # Several topics repeat the same sections, which would leak validation text into training.
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    return Data.from_text("\n\n".join(paragraphs), "Python's documentation")
