"""Read a text file into training data."""

import os
from pathlib import Path

from helpers.data.batches import Data
from helpers.errors import SettingError, as_path, explain_out_of_memory, printable
from helpers.sizes import SIZES

LARGEST = 2**30
STRUCTURED = {"json", "jsonl", "ndjson", "ipynb", "csv", "tsv", "html", "xml", "rtf", "pdf"}
REMEDY = (
    "Save it as plain UTF-8 text, or name its encoding with encoding= (--encoding): "
    "cp1252 for Windows-1252, utf-16 for UTF-16, or utf-16-le if that has no byte-order mark."
)


def load_text(path: str | os.PathLike[str], *, encoding: str | None = None) -> Data:
    """Load UTF-8, or the `encoding` that is named. Tokens are UTF-8 bytes, with LF line ends."""
    path = as_path("path", path)
    name = printable(path.name)
    remedy = "Loading takes up to six times the file's size. Free some memory, or give a part."
    with explain_out_of_memory(f"loading {path}", remedy):
        text = read(path, encoding or "utf-8").lstrip("\ufeff")  # a byte-order mark is not text
        data = Data.from_text(text, name)
    if not text or text.isspace():
        raise SettingError(f"{path} is empty, or only blank. Give a file with text in it.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise SettingError(f"{path} has a NUL on line {line}: it is binary, or UTF-16/32. {REMEDY}")
    data.check_fits(SIZES["tiny"])
    if path.suffix[1:].lower() in STRUCTURED:
        print(
            f"{name} is read as plain text, so the model also learns its field names and "
            "syntax. To train on its content alone, save that as a .txt file."
        )
    return data


def read(path: Path, encoding: str) -> str:
    try:
        if (size := path.stat().st_size) > LARGEST:
            raise SettingError(f"{path} is too large: {size:,} bytes. Give a part, up to 1 GiB.")
        if not path.is_file():
            raise SettingError(f"{path} is a folder, a pipe or a device. Give one text file.")
        return path.read_text(encoding)
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingError(
            f"{path} is not valid {encoding}: line {line} has the byte "
            f"0x{error.object[error.start]:02X}. It has another encoding, mixes encodings, ends in "
            f"the middle of a character, or is binary, like a PDF, Word or gzip file. {REMEDY}"
        ) from None
    except UnicodeError as error:  # "utf-16" needs a byte-order mark
        raise SettingError(f"{path} is not valid {encoding}: {error}. {REMEDY}") from None
    except LookupError:
        raise SettingError(f"Unknown encoding {encoding!r}. Give one such as 'cp1252'.") from None
