"""Where a run is kept: in its `out` folder, or in memory when it stopped and could not go there."""

import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import ClassVar

from helpers.errors import CheckpointError
from helpers.model.gpt import build_model
from helpers.training import distributed
from helpers.training.checkpoint import FILE, Checkpoint, Settings, differences
from helpers.training.run import Run
from helpers.training.state import restore_run


def load_run(folder: str | os.PathLike[str] | None = None, *, engine: str = "auto") -> Run:
    """The run that was saved with `out=folder`, on the best engine here for its precision.

    With no folder: the run that Ctrl-C or a full disk last left unsaved in this process.
    `run.engine` is what runs now, and `run.trained_with` what ran then.
    """
    saved = Store.last_unsaved() if folder is None else Checkpoint.read(Path(folder).expanduser())
    settings = saved.settings
    model = build_model(settings.size, settings.precision, engine, recipe=settings.recipe)
    return restore_run(saved, model)


class Store(ExitStack):
    """One run's hold on its folder, which lasts to the end of the `with` block."""

    unsaved: ClassVar[Checkpoint | None] = None

    def __init__(self, out: str | os.PathLike[str] | None) -> None:
        super().__init__()
        self.folder = None if out is None else Path(out).expanduser()

    @staticmethod
    def last_unsaved() -> Checkpoint:
        if Store.unsaved is None:
            raise CheckpointError(
                "No interrupted run is held in memory. Give the folder that a run was saved in."
            )
        return Store.unsaved

    def open(self, settings: Settings, resume: bool) -> Checkpoint | None:
        """Claim the folder, and return the checkpoint to go on from, if there is one."""
        return distributed.on_first_rank(lambda: self.find(settings, resume))

    def find(self, settings: Settings, resume: bool) -> Checkpoint | None:
        saved = None
        if self.folder is None:
            saved = self.last_unsaved() if resume else None
        elif self.claim(self.folder):
            if not resume:
                raise CheckpointError(
                    f"{self.folder} already holds a run. Continue it with resume=True (--resume), "
                    "or choose another folder."
                )
            saved = Checkpoint.read(self.folder)
        if saved and (changes := differences(saved.settings, settings)):
            raise CheckpointError(
                f"Cannot resume with different settings: the run was started with "
                f"{'; '.join(changes)}. Repeat its settings, or start anew in another folder."
            )
        if not resume:
            return None
        held = Store.unsaved
        if held and held.settings == settings and (not saved or held.step > saved.step):
            saved = held
            self.write(held)  # at once, so that a disk which is still full says so now
        if saved:
            print(f"Resuming after step {saved.step} of {settings.steps}.")
        else:  # as after a kill before the first save
            print(f"{self.folder} holds no checkpoint yet, so the run starts from its first step.")
        return saved

    def claim(self, folder: Path) -> bool:
        """Make the folder and keep other runs out. Returns whether it holds a checkpoint."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise CheckpointError(f"Cannot save in {folder}: {cause}. Choose another.") from None
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            raise CheckpointError(f"Cannot save in {folder}: it is not writable. Choose another.")
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            self.callback(os.close, descriptor)  # the lock goes with it, even after a kill
            with suppress(OSError):  # some network disks have no locks
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise CheckpointError(
                        f"Another run is writing to {folder}. Stop it, or choose another folder."
                    ) from None
        return (folder / FILE).exists()

    def save(self, checkpoint: Checkpoint) -> None:
        distributed.on_first_rank(lambda: self.write(checkpoint))

    def write(self, checkpoint: Checkpoint) -> None:
        held, Store.unsaved = Store.unsaved, checkpoint  # stays, unless the write succeeds
        if self.folder is not None:
            checkpoint.write(self.folder)
            Store.unsaved = held

    def finished(self, settings: Settings) -> None:
        """An interrupted copy of a run that has now reached its end is of no more use."""
        if Store.unsaved and Store.unsaved.settings == settings:
            Store.unsaved = None

    def how_to_go_on(self) -> str:
        if self.folder is None:
            return "helpers.load_run() returns the run so far, and resume=True continues it."
        return f"It is saved in {self.folder}, and resume=True (--resume) continues it."
