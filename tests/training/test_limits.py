"""What is too large is refused at once, and a lack of memory or disk names its remedy."""

import errno
import itertools
import os
import sys

import pytest
from engine_checks import SIZE, TASK
from run_checks import output_of, train

import helpers
from helpers.analysis import memory, validation
from helpers.errors import OutOfMemoryError, SettingError

THIN = helpers.Size(width=16, layers=1001, heads=1, context=8, batch=1)
TOO_LARGE = {
    "layers is too large": lambda model: helpers.build_model(THIN),
    "layers.*1,000": lambda model: train(size=THIN),
    "history.*100,000": lambda model: helpers.Recipe(history=10**9),
    "margin.*64": lambda model: helpers.Recipe(margin=10**12),
    "max_new_tokens.*100,000": lambda model: helpers.generate(model, ["a"], 10**9),
    "prompts.*100,000": lambda model: helpers.generate(model, itertools.repeat("a")),
    "a non-empty answer for each": lambda model: validation.exact_continuation(
        model, ["a"], itertools.repeat("a")
    ),
    "lines.*10,000,000": lambda model: helpers.reversal_task(10**8),
    "gib is inf": lambda model: memory.largest(SIZE, "fp8-te", "batch", float("inf")),
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_a_value_beyond_its_limit_is_refused(message):
    with pytest.raises(SettingError, match=message):
        TOO_LARGE[message](helpers.build_model(SIZE, "fp32"))


def test_the_largest_batch_is_found_in_any_amount_of_memory():
    batch = memory.largest(SIZE, "fp8-te", "batch", 10**6)
    peaks = [memory.peak_mib(helpers.get_size(SIZE, batch=n), "fp8-te") for n in (batch, batch + 1)]
    assert peaks[0] <= memory.USABLE * 1024 * 10**6 < peaks[1]


SHORT_OF_MEMORY = """
import resource, sys
from helpers import load_run, load_text
from helpers.errors import OutOfMemoryError

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for spare in 10, 50:  # MiB: too little to read the file, then too little for its copy
    resource.setrlimit(resource.RLIMIT_AS, (used + spare * 2**20, -1))
    for load, path in (load_text, sys.argv[1]), (load_run, sys.argv[2]):
        try:
            load(path)
        except OutOfMemoryError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_a_file_that_memory_cannot_hold_names_the_remedy(tmp_path):
    (tmp_path / "book.txt").write_text("abc " * 10**7)
    train(precision="fp32", size=helpers.Size(512, 1, 1, 8, 1), steps=1, out=tmp_path)
    output = output_of("-c", SHORT_OF_MEMORY, tmp_path / "book.txt", tmp_path)
    assert output.count("or give a part") == output.count("Free twice the file's size") == 2


@pytest.mark.parametrize("score", [helpers.evaluate, validation.held_out_logits])
def test_scoring_without_enough_memory_names_the_remedy(score):
    def fail(*_):
        raise RuntimeError(f"DefaultCPUAllocator: {os.strerror(errno.ENOMEM)}")

    model = helpers.build_model(SIZE, "fp32")
    model.block(0).register_forward_hook(fail)
    with pytest.raises(OutOfMemoryError, match="smaller batch|fewer batches"):
        score(model, TASK)
