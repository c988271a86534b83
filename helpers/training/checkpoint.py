"""The checkpoint file: one safetensors file of plain tensors and JSON, written atomically.

docs/training.md lists what it holds. Every released version must stay readable: tests/fixtures/
keeps a run saved in each.
"""

import inspect
import json
import os
import shutil
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from helpers.errors import CheckpointError, at_least, explain_out_of_memory, printable
from helpers.numerics.recipes import Recipe
from helpers.sizes import Size

FILE = "checkpoint.safetensors"
FORMAT, VERSION = "fp8-course", 1
STORED_NAMES = {"compiled": "fast"}  # a setting's name in the code, and in the file

T = TypeVar("T")


def stored(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    return {STORED_NAMES.get(name, name): value for name, value in pairs}


@dataclass(frozen=True)
class Settings:
    """What decides a run's losses, and so must stay the same when it resumes."""

    text: str  # a digest
    precision: str
    size: Size
    recipe: Recipe
    steps: int
    seed: int
    optimizer: str

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Settings":
        size, recipe = rebuild(Size, values["size"]), rebuild(Recipe, values["recipe"])
        return rebuild(cls, values | {"size": size, "recipe": recipe})


class State(TypedDict):
    """Whatever is not a tensor, ready for JSON."""

    step: int
    val_losses: list[tuple[int, float]]
    trained_with: list[tuple[int, str]]
    peak_mib: float | None
    loss_scaler: dict[str, float]


@dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    state: State
    tensors: dict[str, Tensor]  # on the CPU

    @property
    def step(self) -> int:
        return self.state["step"]

    def write(self, folder: Path) -> None:
        """Whenever this is cut short, the folder holds the last checkpoint or this one, whole."""
        content = {"settings": asdict(self.settings, dict_factory=stored), "state": self.state}
        run = json.dumps(content, default=lambda number: number.item())  # NumPy's numbers
        header = {"format": FORMAT, "version": str(VERSION), "run": run}
        header["crc32"] = checksum(run, self.tensors)
        # A folder, because safetensors makes temporary files of its own, which a kill would strand.
        scratch = folder / "checkpoint.partial"
        try:
            scratch.mkdir(exist_ok=True)
            save_file(self.tensors, scratch / FILE, header)
            with suppress(OSError):  # follow the umask, where the disk has permissions at all
                (scratch / FILE).chmod(scratch.stat().st_mode & 0o666)
            flush(scratch / FILE, os.O_RDWR)
            os.replace(scratch / FILE, folder / FILE)
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or str(error).rpartition(": ")[2]
            mib = sum(tensor.nbytes for tensor in self.tensors.values()) / 2**20
            remedy = f"Any earlier checkpoint is intact. Make room to write {mib:.1f} MiB there"
            if not os.path.isdir(folder):
                cause, remedy = "the folder is gone", "Choose another folder"
            elif not os.access(folder, os.W_OK):
                remedy = "Any earlier checkpoint is intact. Make the folder writable"
            raise CheckpointError(
                f"Cannot save step {self.step} in {folder}: {cause}. "
                f"{remedy}, then use resume=True (--resume)."
            ) from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):  # so that the rename outlasts a power cut; Windows cannot do this
            flush(folder, os.O_RDONLY)

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        path = check_name(folder) / FILE
        try:
            path.open("rb").close()  # safetensors reports every failure to open as a missing file
            with (
                explain_out_of_memory(f"reading {path}", "Free twice the file's size."),
                safe_open(path, "pt") as file,
            ):
                header = file.metadata() or {}
                check_version(path, header)
                # Cloned, because a mapped file must not be replaced or changed while it is in use.
                names = file.keys()
                tensors = {name: file.get_tensor(name).clone() for name in names}
        except (FileNotFoundError, NotADirectoryError):
            raise CheckpointError(
                f"{folder} holds no {FILE}. Give the folder that was passed as out (--out)."
            ) from None
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error}. Check the path.") from None
        except SafetensorError as error:
            raise damaged(path, str(error)) from None
        if header.get("crc32") != checksum(header.get("run", ""), tensors):
            raise damaged(path, "its checksum is wrong")
        try:
            content = json.loads(header["run"])
            saved = cls(Settings.from_json(content["settings"]), content["state"], tensors)
            saved.check_metadata()
        except CheckpointError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            sign = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise damaged(path, sign) from None
        return saved

    def check_metadata(self) -> None:
        """A model is built to the metadata's sizes, so check them against the tensors first."""
        settings, size, tensors = self.settings, self.settings.size, self.tensors
        weights = sum(t.numel() for name, t in tensors.items() if name.startswith("weights."))
        claims: dict[str, tuple[object, object]] = {
            "context and width": (
                [size.context, size.width],
                list(tensors["weights.positions.weight"].shape),
            ),
            "number of weights": (size.weights, weights),
            "batch": ([2, size.batch, size.context], list(tensors["next_batch"].shape)),
            "step": (at_least("step", self.step, 0, up_to=settings.steps), len(tensors["losses"])),
        }
        if settings.recipe.scaling == "delayed":
            lengths = {len(t) for name, t in tensors.items() if name.endswith(".history")}
            claims["amax history"] = ([settings.recipe.history], sorted(lengths))
        for name, (claimed, found) in claims.items():
            if claimed != found:
                raise ValueError(f"its metadata gives the {name} as {claimed}, its tensors {found}")
        if missing := State.__required_keys__ - self.state.keys():
            raise KeyError(min(missing))


def check_name(folder: Path) -> Path:
    """safetensors can write under such a name, but cannot read the file back."""
    if (name := printable(str(folder))) != str(folder):
        raise CheckpointError(f"The path {name} is not valid UTF-8. Rename the folder.")
    return folder


def damaged(path: Path, sign: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is truncated or damaged ({sign}). Copy it again, or train in a new folder."
    )


def flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(run: str, tensors: dict[str, Tensor]) -> str:
    crc = zlib.crc32(run.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).numpy().data, crc)
    return f"{crc:08x}"


def check_version(path: Path, header: dict[str, str]) -> None:
    if header.get("format") != FORMAT:
        raise CheckpointError(f"{path} was not saved by this course. Give another folder.")
    if header.get("version") != str(VERSION):
        raise CheckpointError(
            f"{path} has format version {header.get('version')}, and this copy of the course "
            f"reads up to {VERSION}. Update the course."
        )


def rebuild(kind: type[T], values: dict[str, object]) -> T:
    """Undo `asdict` and JSON for one dataclass. A field that the file lacks takes its default."""
    names = stored((name, name) for name in inspect.signature(kind).parameters)
    values = stored(values.items())
    if unknown := sorted(values.keys() - names.keys()):
        raise CheckpointError(
            f"The run was saved with a setting that this copy of the course lacks "
            f"({', '.join(unknown)}). Update the course."
        )
    return kind(**{names[k]: tuple(v) if isinstance(v, list) else v for k, v in values.items()})


def differences(saved: Settings | Size | Recipe, asked: Settings | Size | Recipe) -> list[str]:
    """Each setting that differs, in words."""
    found = []
    for field in fields(saved):
        old, new = getattr(saved, field.name), getattr(asked, field.name)
        if isinstance(old, Size | Recipe):
            found += differences(old, new)
        elif old != new:
            detail = "another text" if field.name == "text" else f"{field.name}={old}, not {new}"
            found.append(detail)
    return found
