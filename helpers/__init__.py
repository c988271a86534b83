"""The model, training loop and measurements that the FP8 course's notebooks share."""

from helpers.assessment.verdict import assess
from helpers.conversion import convert
from helpers.corpus import course_text
from helpers.formats import FORMATS, round_to
from helpers.generation import generate
from helpers.hardware import detect
from helpers.model import build_model
from helpers.recipes import Recipe
from helpers.run import Run
from helpers.saving import load_run
from helpers.schemes import fake_quantize
from helpers.sizes import SIZES, Size, get_size
from helpers.synthetic import held_out_prompts, reversal_task
from helpers.text import load_text
from helpers.training import evaluate, train

__all__ = [
    "FORMATS",
    "SIZES",
    "Recipe",
    "Run",
    "Size",
    "assess",
    "build_model",
    "convert",
    "course_text",
    "detect",
    "evaluate",
    "fake_quantize",
    "generate",
    "get_size",
    "held_out_prompts",
    "load_run",
    "load_text",
    "reversal_task",
    "round_to",
    "train",
]
