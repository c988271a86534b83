"""Where a run is kept: in its `out` folder, or in memory when it stopped and could not go there."""

import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from filelock import FileLock, Timeout

from helpers.errors import CheckpointError, as_path
from helpers.model.gpt import build_model
from helpers.training import distributed
from helpers.training.checkpoint import FILE, Checkpoint, Settings, check_name, differences
from helpers.training.run import Run
from helpers.training.state import restore_run


def load_run(folder: str | os.PathLike[str] | None = None, *, engine: str = "auto") -> Run:
    """The run that was saved with `out=folder`, on the best engine here for its precision.

    With no folder: the run that Ctrl-C or a full disk last left unsaved in this process.
    `run.engine` is what runs now, and `run.trained_with` what ran then.
    """
    saved = Store.last_unsaved() if folder is None else Checkpoint.read(as_path("folder", folder))
    settings = saved.settings
    model = build_model(settings.size, settings.precision, engine, recipe=settings.recipe)
    return restore_run(saved, model)


class Store(ExitStack):
    """One run's hold on its folder, which lasts to the end of the `with` block."""

    # The furthest checkpoint of each run that no folder holds, with the latest run last. All stores
    # share it: a notebook's stop button leaves the user no value to hand to the next call.
    unsaved: ClassVar[dict[Settings, Checkpoint]] = {}

    def __init__(self, out: str | os.PathLike[str] | None) -> None:
        super().__init__()
        self.folder = None if out is None else as_path("out", out)
        self.hold: tuple[Path, os.stat_result] | None = None  # the lock file, as it was claimed
        try:  # so that a change of directory cannot move it
            self.folder = self.folder and check_name(self.folder.absolute())
        except FileNotFoundError:
            raise CheckpointError("The working directory is gone. Give a full path.") from None

    @classmethod
    def last_unsaved(cls) -> Checkpoint:
        if not cls.unsaved:
            raise CheckpointError(
                "No interrupted run is in memory. Give a saved run's folder. "
                "A finished run can be trained further only if it was saved, with out=."
            )
        return next(reversed(cls.unsaved.values()))

    def open(self, settings: Settings, resume: bool) -> Checkpoint | None:
        """Claim the folder, and return the checkpoint to go on from, if there is one."""
        return distributed.on_first_rank(lambda: self.find(settings, resume))

    def find(self, settings: Settings, resume: bool) -> Checkpoint | None:
        if self.folder and self.claim(self.folder):
            if not resume:
                raise CheckpointError(
                    f"{self.folder} already holds a run. Continue it with resume=True (--resume), "
                    "or choose another folder."
                )
            saved: Checkpoint | None = Checkpoint.read(self.folder)
        elif resume:
            saved = None if self.folder else self.unsaved.get(settings) or self.last_unsaved()
        else:
            return None
        if saved and saved.step == saved.settings.steps < settings.steps:  # train it further
            saved = replace(saved, settings=replace(saved.settings, steps=settings.steps))
        if saved and (changes := differences(saved.settings, settings)):
            raise CheckpointError(
                f"Cannot resume with different settings: the run was started with "
                f"{'; '.join(changes)}. Repeat its settings, or start anew in another folder. "
                "Only a finished run can be given more steps."
            )
        held = self.unsaved.get(settings)
        if held and (not saved or held.step > saved.step):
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
        lock = FileLock(folder / "checkpoint.lock", blocking=False, fallback_to_soft=False)
        held = Path(lock.lock_file)
        try:
            self.enter_context(lock)
        except Timeout:
            raise CheckpointError(f"Another run is writing to {folder}. Stop it first.") from None
        except (OSError, NotImplementedError) as error:  # a soft lock would outlive a kill
            print(f"Cannot lock {folder} ({error}). Start no other run in it.")
            held = folder
        self.hold = held, held.stat()
        self.callback(self.remove_lock_file, Path(lock.lock_file))  # before the release
        return (folder / FILE).exists()

    def lost_hold(self) -> bool:
        """Whether the folder was deleted, moved or emptied after it was claimed."""
        try:
            return bool(self.hold and not os.path.samestat(self.hold[0].stat(), self.hold[1]))
        except OSError:
            return True

    def remove_lock_file(self, path: Path) -> None:
        if os.name == "posix" and not self.lost_hold():  # on Windows, filelock removes it
            path.unlink(missing_ok=True)

    def claim_again(self, folder: Path, ours: Checkpoint) -> None:
        """Go on saving under the same name, unless another run has taken it."""
        cause = f"{folder} was deleted, moved or emptied during the run"
        self.close()
        try:
            found = Checkpoint.read(folder) if self.claim(folder) else ours
            if found.settings != ours.settings or found.step > ours.step:
                raise CheckpointError("It now holds another run.")
        except CheckpointError as error:
            raise CheckpointError(
                f"{cause}. {error} In a notebook, this run is still in memory, "
                "and resuming it in another folder saves it."
            ) from None
        with suppress(OSError):  # the terminal may be gone too
            print(f"{cause}. It is made again, for this checkpoint and the later ones.")

    def save(self, checkpoint: Checkpoint) -> None:
        distributed.on_first_rank(lambda: self.write(checkpoint))

    def write(self, checkpoint: Checkpoint) -> None:
        if self.folder is None:
            self.keep(checkpoint)
            return
        try:
            if self.lost_hold():
                self.claim_again(self.folder, checkpoint)
            checkpoint.write(self.folder)
        except BaseException:
            self.keep(checkpoint)
            raise

    def keep(self, checkpoint: Checkpoint) -> None:
        earlier = self.unsaved.pop(checkpoint.settings, checkpoint)
        self.unsaved[checkpoint.settings] = max(checkpoint, earlier, key=lambda each: each.step)

    def finished(self, settings: Settings) -> None:
        """An interrupted copy of a run that has now reached its end is of no more use."""
        self.unsaved.pop(settings, None)

    def how_to_go_on(self) -> str:
        if self.folder is None:
            return "helpers.load_run() returns its furthest step, and resume=True continues it."
        return f"It is saved in {self.folder}, and resume=True (--resume) continues it."
