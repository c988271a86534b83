"""`python -m helpers train`: a thin front on `helpers.train`, alone or under `torchrun`."""

import argparse

from helpers.data.text import load_text
from helpers.errors import CourseError, SettingError, at_least, positive
from helpers.hardware.choice import ENGINES, PRECISIONS, choose
from helpers.numerics.recipes import RECIPES
from helpers.sizes import LARGEST_FIELD, SIZES, get_size
from helpers.training import distributed
from helpers.training.loop import MOST_STEPS, train
from helpers.training.optimizers import OPTIMIZERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", required=True, metavar="FILE", help="the text to train on")
    add("--encoding", help="of the text, if it is not UTF-8; for example cp1252 or utf-16")
    add("--precision", default="fp8", help=f"{', '.join(PRECISIONS)} (default: fp8)")
    add("--engine", default="auto", help=f"auto, {', '.join(ENGINES)} (default: auto)")
    add("--recipe", help=f"{', '.join(RECIPES)} (default: the precision's own)")
    add("--optimizer", default="adamw", help=f"{', '.join(OPTIMIZERS)} (default: adamw)")
    add("--size", default="tiny", help=f"{', '.join(SIZES)} (default: tiny)")
    add("--batch", type=int, help="sequences in a step, over all ranks (default: the size's)")
    add("--lr", type=float, help="the peak learning rate (default: the size's)")
    add("--steps", type=int, default=200, metavar="N", help="default: 200")
    add("--seed", type=int, default=0, help="default: 0")
    add("--eval-every", type=int, default=50, metavar="K", help="default: 50")
    add("--out", required=True, metavar="DIR", help="the folder to save the run in")
    add("--save-every", type=int, metavar="K", help="default: at every evaluation")
    add("--resume", action="store_true", help="continue the run in DIR; repeat its other flags")


def check_numbers(args: argparse.Namespace) -> None:
    """`train` checks these too, but its errors name Python's arguments."""
    at_least("--steps", args.steps, 1, up_to=MOST_STEPS)
    at_least("--seed", args.seed, 0, up_to=2**64 - 1)
    at_least("--eval-every", args.eval_every, 1)
    if args.save_every is not None:
        at_least("--save-every", args.save_every, 1)
    if args.batch is not None:
        at_least("--batch", args.batch, 1, up_to=LARGEST_FIELD)
    if args.lr is not None:
        positive("--lr", args.lr)


def check_choice(args: argparse.Namespace) -> None:
    try:
        choose(args.precision, args.engine, args.recipe)
    except CourseError as error:
        raise SettingError(f"{error} The flags are --precision, --engine and --recipe.") from None


def main(args: argparse.Namespace) -> int:
    check_numbers(args)
    changes = {name: value for name in ("batch", "lr") if (value := vars(args)[name]) is not None}
    size = get_size(args.size, **changes)
    data = load_text(args.text, encoding=args.encoding)
    with distributed.process_group():
        check_choice(args)  # only now does each rank have its GPU
        run = train(
            data,
            args.precision,
            args.engine,
            size,
            args.steps,
            args.seed,
            args.eval_every,
            args.out,
            save_every=args.save_every,
            resume=args.resume,
            recipe=args.recipe,
            optimizer=args.optimizer,
        )
        if distributed.rank() == 0:
            print(run.model.choice)
            print(f"Validation loss {run.val_loss:.4f} after {len(run.losses)} steps.")
            print(f"Saved. Open it with helpers.load_run({args.out!r}).")
    return 0
