"""Read a text file into training data, however it was saved."""

import codecs
import os
import re
from pathlib import Path

from helpers.data.batches import Data
from helpers.errors import SettingError
from helpers.sizes import SIZES

LARGEST = 2**30
SAMPLE = 2**16  # bytes that are looked at before the whole file is read
MARKS = {  # UTF-32 comes first, because its mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
CONTAINERS = {b"%PDF-": "a PDF", b"PK\x03\x04": "a ZIP or Office file", b"\x1f\x8b": "a gzip file"}
CONTROLS = re.compile(r"[\x00-\x07\x0e-\x1a\x1c-\x1f]")  # all but spacing and a terminal's escapes


def load_text(path: str | os.PathLike[str], *, encoding: str | None = None) -> Data:
    """Load a text file. Its tokens are its UTF-8 bytes, with "\\n" at the end of each line.

    UTF-8, UTF-16 and UTF-32 are recognised. Name any other, as in `encoding="cp1252"`: nothing in
    a file tells one code page from another, and a wrong guess would garble it in silence.
    """
    path = Path(path).expanduser()
    try:
        text = read(path, encoding)
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise SettingError(f"{path} is empty, or only blank. Give a file with text in it.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise SettingError(f"{path} has binary data (a NUL) on line {line}. Give plain text.")
    data = Data.from_text(text, path.name)
    data.check_fits(SIZES["tiny"])
    return data


def read(path: Path, encoding: str | None) -> str:
    size = path.stat().st_size
    if not path.is_file():
        kind = "a folder" if path.is_dir() else "a pipe or a device"
        raise SettingError(f"{path} is {kind}. Give one text file.")
    if size > LARGEST:
        raise SettingError(
            f"{path} is too large: {size:,} bytes, and the limit is 1 GiB, because the text is "
            "held in memory. Give a part of it."
        )
    with path.open("rb") as file:
        sample = file.read(SAMPLE)
    for signature, kind in CONTAINERS.items():
        if sample.startswith(signature):
            raise SettingError(f"{path} is binary: {kind}. Extract its text, and give that.")
    marked = next((name for mark, name in MARKS.items() if sample.startswith(mark)), None)
    encoding = marked or encoding or unmarked_encoding(sample)
    try:
        start = sample.decode(encoding, errors="replace")
    except (LookupError, UnicodeError):
        raise SettingError(f"Unknown encoding {encoding!r}. Give one such as 'cp1252'.") from None
    if looks_binary(start):
        raise SettingError(f"{path} is binary, not text. Give plain text, saved as UTF-8.")
    try:
        return path.read_bytes().decode(encoding)
    except UnicodeDecodeError as error:
        raise SettingError(undecodable(path, encoding, error)) from None


def looks_binary(text: str) -> bool:
    """Random bytes are a tenth control characters. Text has next to none."""
    return len(CONTROLS.findall(text)) > 1 + len(text) // 50


def unmarked_encoding(sample: bytes) -> str:
    """In any script, wide text gives itself away by the NULs beside its spaces and line ends."""
    scores = {}
    for name in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        text = sample.decode(name, errors="replace")
        spacing = sum(map(text.count, " \r\n"))
        # One stray NUL in 8-bit text can pass for one wide space, but not for many of its spaces.
        if spacing > 1 + sample.count(b" ") // 10 and not looks_binary(text):
            scores[name] = spacing
    return max(scores, key=scores.__getitem__, default="utf-8")


def undecodable(path: Path, encoding: str, error: UnicodeDecodeError) -> str:
    before = error.object[: error.start].decode(encoding, errors="replace")
    line = max(before.count("\n"), before.count("\r")) + 1
    cause = f"{path} is not valid {encoding.upper()}"
    if error.end == len(error.object) and (encoding != "utf-8" or not before.isascii()):
        return f"{cause}: it ends in the middle of a character. Copy it again, or cut line {line}."
    cause += f": line {line} has the byte 0x{error.object[error.start]:02X}"
    if encoding != "utf-8":
        return f"{cause}. Save it as UTF-8."
    if not before.isascii():
        return f"{cause}, after text that is. It mixes encodings, or is damaged: mend that line."
    return (
        f"{cause}. It may be Windows-1252 or another code page. Save it as UTF-8, or name its "
        "encoding, as in encoding='cp1252' (--encoding cp1252)."
    )
