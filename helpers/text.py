"""Read a text file into training data."""

import os
from pathlib import Path

from helpers.data import Data
from helpers.errors import SettingError


def load_text(path: str | os.PathLike[str]) -> Data:
    """Load a UTF-8 text file. Its tokens are its bytes."""
    path = Path(path).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not text:
        raise SettingError(f"{path} is empty. Give a file with text in it.")
    return Data.from_text(text, path.name)
