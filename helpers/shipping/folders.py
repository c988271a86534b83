"""Write a folder whole, or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from helpers.errors import CheckpointError, as_path

UNFINISHED = ".unfinished-"


@contextmanager
def new_folder(folder: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """A private draft to write a model in, and the path that it moves to once it is whole.

    An empty folder is filled and not replaced, so it keeps its mode, its owner and its group.
    """
    target = Path(os.path.realpath(as_path("The folder", folder)))
    try:
        check_unused(target)
        place = target if target.exists() else target.parent
        place.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=UNFINISHED, dir=place) as scratch:
            yield (draft := Path(scratch, "model")), target
            check_unused(target)
            publish(draft, target)
    except Exception as error:
        # safetensors and tokenizers report the system's errors in classes of their own.
        if not (isinstance(error, OSError) or "(os error " in str(error)):
            raise
        raise CheckpointError(
            f"{target} was not written ({error}). The model is unchanged. Free some space, or give "
            "another folder."
        ) from None


def check_unused(target: Path) -> None:
    files = target.iterdir() if target.is_dir() else ()
    if target.is_file() or any(not path.name.startswith(UNFINISHED) for path in files):
        raise CheckpointError(f"{target} exists, and is never overwritten. Give a new folder.")


def publish(draft: Path, target: Path) -> None:
    config = draft / "config.json"  # its mode follows the umask; safetensors' files are private
    for path in draft.glob("*.safetensors"):
        if path.stat().st_mode != config.stat().st_mode:  # some file systems have no chmod
            shutil.copymode(config, path)
    if not target.exists():
        draft.rename(target)
        return
    with ExitStack() as undo:
        for path in sorted(draft.iterdir(), key=config.__eq__):  # nothing loads before the config
            undo.callback(path.rename(target / path.name).rename, path)
        undo.pop_all()
