"""What each rank does for test_distributed.py. It leaves its findings in the folder it is given."""

import json
import signal
import sys
from pathlib import Path

from engine_checks import SIZE
from run_checks import train

import helpers
from helpers.errors import CourseError
from helpers.training import distributed
from helpers.training.checkpoint import Checkpoint

UNEVEN = helpers.get_size(SIZE, batch=5)


def scales(run):
    states = run.model.scales().items()
    return {name: [state.scale.item(), *state.history.tolist()] for name, state in states}


def refusal(**settings):
    try:
        train(**settings)
    except CourseError as error:
        return str(error)


def press_ctrl_c_on_rank_1(run):
    if distributed.rank() == 1 and len(run.losses) == 3:
        signal.raise_signal(signal.SIGINT)


def main(folder):
    found, write = {"writes": 0, "rows": []}, Checkpoint.write

    def count_writes(*arguments):
        found["writes"] += 1
        write(*arguments)

    def watch_rows(run):
        if len(run.losses) == 1:
            run.model.register_forward_pre_hook(lambda _, args: found["rows"].append(len(args[0])))

    Checkpoint.write = count_writes
    run = train(precision="fp32", size=UNEVEN, on_step=watch_rows)
    found["fp32"] = [*run.losses, run.val_loss]
    found["fp8"] = train(size=SIZE).losses
    found["first_scales"] = scales(train(size=SIZE, steps=1, recipe=helpers.Recipe(margin=1)))

    run = train()
    found["whole"], found["scales"] = run.losses, scales(run)
    try:
        train(out=folder / "run", on_step=press_ctrl_c_on_rank_1)
    except KeyboardInterrupt as interrupt:
        found["interrupt"] = str(interrupt)
    found["resumed"] = train(out=folder / "run", resume=True).losses
    found["taken"] = refusal(out=folder / "run")
    found["small"] = refusal(size=helpers.get_size(SIZE, batch=1))
    found["from_one"] = train(precision="fp32", size=UNEVEN, out=folder / "one", resume=True).losses
    (folder / f"{distributed.rank()}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    with distributed.process_group():
        main(Path(sys.argv[1]))
