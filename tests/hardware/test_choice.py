"""What `choose` decides, on machines described by hand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers.errors import CourseError, SettingError, UnavailableError
from helpers.hardware.choice import ENGINES, KERNELS, PRECISIONS, choose
from helpers.hardware.machine import Machine
from helpers.hardware.te_probe import ABSENT, TRIALS, Install, Trial, diagnose
from helpers.numerics.recipes import RECIPES, Recipe


def gpu(name, capability, passed="", fused=False, te=None):
    recipes = {key: Trial(key in passed.split(), f"no {key} here") for key in TRIALS}
    te = te or (Install("working") if passed else ABSENT)
    return Machine("cuda", name, capability, te=te, recipes=recipes, fused=Trial(fused, "no fused"))


HOPPER = "bf16 delayed current block"
MACHINES = {
    machine.name: machine
    for machine in [
        Machine("cpu", "CPU"),
        Machine("mps", "Apple"),
        gpu("P100", (6, 0)),
        gpu("V100", (7, 0)),
        gpu("T4", (7, 5)),
        gpu("A100", (8, 0), "bf16"),
        gpu("A100 without TE", (8, 0)),
        gpu("L4", (8, 9), "bf16 delayed current", fused=True),
        gpu("H100", (9, 0), HOPPER, fused=True),
        gpu("H100 without TE", (9, 0), fused=True),
        gpu("H100 with broken TE", (9, 0), fused=True, te=diagnose(StopIteration())),
        gpu("H100 without TE or gcc", (9, 0)),
        gpu("B200", (10, 0), f"{HOPPER} mxfp8 nvfp4", fused=True),
        gpu("RTX 5090", (12, 0), HOPPER, fused=True),
    ]
}


@pytest.mark.parametrize(
    ("name", "auto", "fp8", "bf16", "fp16"),
    [
        ("CPU", "fp32 torch", "emulated", "emulated", "emulated"),
        ("Apple", "fp32 torch", "emulated", "torch", "torch"),
        ("P100", "fp32 torch", "emulated", "emulated", "torch"),
        ("V100", "fp16 torch", "emulated", "emulated", "torch"),
        ("T4", "fp16 torch", "emulated", "emulated", "torch"),
        ("A100", "bf16 te", "emulated", "te", "torch"),
        ("A100 without TE", "bf16 torch", "emulated", "torch", "torch"),
        ("L4", "fp8 te", "te", "te", "torch"),
        ("H100", "fp8 te", "te", "te", "torch"),
        ("H100 without TE", "fp8 fused", "fused", "torch", "torch"),
        ("H100 with broken TE", "fp8 fused", "fused", "torch", "torch"),
        ("H100 without TE or gcc", "bf16 torch", "emulated", "torch", "torch"),
        ("B200", "fp8 te", "te", "te", "torch"),
        ("RTX 5090", "fp8 te", "te", "te", "torch"),
    ],
)
def test_each_machine_gets_the_best_that_it_runs(name, auto, fp8, bf16, fp16):
    choice = choose(machine=MACHINES[name])
    assert f"{choice.precision} {choice.engine}" == auto
    engines = [choose(p, machine=MACHINES[name]).engine for p in ("fp8", "bf16", "fp16", "fp32")]
    assert engines == [fp8, bf16, fp16, "torch"]


@pytest.mark.parametrize(
    ("name", "scaling", "engine"),
    [
        ("L4", "current", "te"),
        ("L4", "block", "emulated"),
        ("H100", "block", "te"),
        ("H100", "none", "emulated"),
        ("H100", "mx", "emulated"),
        ("B200", "mx", "te"),
        ("RTX 5090", "mx", "emulated"),
        ("H100 without TE", "current", "emulated"),
    ],
)
def test_fp8_follows_the_trial_of_its_own_scaling(name, scaling, engine):
    assert choose("fp8", recipe=Recipe(scaling), machine=MACHINES[name]).engine == engine


@pytest.mark.parametrize(
    ("name", "engine", "precision"),
    [
        ("H100", "torch", "bf16"),
        ("A100", "te", "bf16"),
        ("T4", "torch", "fp16"),
        ("CPU", "emulated", "fp8"),
    ],
)
def test_auto_precision_respects_an_explicit_engine(name, engine, precision):
    assert choose(engine=engine, machine=MACHINES[name]).precision == precision


@pytest.mark.parametrize("name", MACHINES)
def test_fp4_is_emulated_except_where_nvfp4_passed_its_trial(name):
    recipes = "nvfp4", "mxfp4", "naive-fp4"
    engines = [choose(recipe=recipe, machine=MACHINES[name]).engine for recipe in recipes]
    assert engines == ["te" if name == "B200" else "emulated", "emulated", "emulated"]


def test_native_16_bit_matmuls_can_still_be_asked_for_on_a_cpu():
    assert choose("bf16", "torch", machine=MACHINES["CPU"]).engine == "torch"


def test_a_choice_names_what_runs_and_says_why():
    assert choose(machine=MACHINES["H100"]).label == "fp8 · te · H100"
    assert "loss scaling" in choose(machine=MACHINES["T4"]).reason
    assert "no FP8 tensor cores" in choose("fp8", machine=MACHINES["A100"]).reason


@pytest.mark.parametrize(
    ("name", "arguments", "error", "remedy"),
    [
        ("CPU", ("fp7",), SettingError, "bf16"),
        ("CPU", ("fp8", "cuda"), SettingError, "emulated"),
        ("CPU", ("fp8", "auto", "late"), SettingError, "delayed"),
        ("H100", ("fp8", "torch"), SettingError, "'emulated' or 'te' or 'fused'"),
        ("H100", ("fp32", "te"), SettingError, "'torch'"),
        ("H100", ("fp8", "fused", "block"), SettingError, "emulated"),
        ("H100", ("fp8", "te", Recipe("none")), SettingError, "emulated"),
        ("B200", ("mxfp4", "te"), SettingError, "emulated"),
        ("H100", ("nvfp4", "te"), UnavailableError, "engine='emulated'"),
        ("CPU", ("fp8", "te"), UnavailableError, "engine='emulated'"),
        ("A100", ("fp8", "fused"), UnavailableError, "engine='emulated'"),
        ("H100 without TE", ("fp8", "te"), UnavailableError, "engine='fused'.*install-te"),
        ("H100 with broken TE", ("bf16", "te"), UnavailableError, "engine='torch'.*install-te"),
    ],
)
def test_a_request_that_cannot_run_names_the_remedy(name, arguments, error, remedy):
    with pytest.raises(error, match=remedy):
        choose(*arguments, machine=MACHINES[name])


def test_nobody_is_told_to_install_te_for_a_gpu_that_cannot_use_it():
    with pytest.raises(UnavailableError) as caught:
        choose("fp8", "te", machine=MACHINES["T4"])
    assert "install-te" not in str(caught.value)


@given(
    st.sampled_from(list(MACHINES.values())),
    st.sampled_from(PRECISIONS),
    st.sampled_from(["auto", *ENGINES]),
    st.sampled_from([None, *RECIPES, Recipe("none")]),
    st.sampled_from(list(KERNELS)),
)
def test_a_request_runs_as_asked_or_raises(machine, precision, engine, recipe, target):
    try:
        choice = choose(precision, engine, recipe, machine, target=target)
    except CourseError as error:
        assert engine != "auto" or "recipe" in str(error)
        return
    assert precision in ("auto", choice.precision)
    assert engine in ("auto", choice.engine)
    # Whatever "auto" picks could also have been asked for by name.
    again = choose(choice.precision, choice.engine, choice.recipe, machine, target=target)
    assert again.label == choice.label


@pytest.mark.parametrize(
    ("name", "recipe", "device", "engine", "reason"),
    [
        ("H100", None, None, "fused", "passed"),
        ("H100", "block", None, "te", "passed"),
        ("H100 without TE", None, None, "fused", "passed"),
        ("H100 without TE", "block", None, "emulated", "no block here"),
        ("T4", None, None, "emulated", "no FP8 tensor cores"),
        ("H100", "delayed", None, "emulated", "not for delayed scaling"),
        ("H100", None, torch.device("cpu"), "emulated", "on the cpu. The fused engine takes over"),
    ],
)
def test_a_drop_in_layer_follows_the_machine_and_its_device(name, recipe, device, engine, reason):
    choice = choose("fp8", "auto", recipe, MACHINES[name], target="linear", device=device)
    assert (choice.engine, choice.recipe.scaling) == (engine, recipe or "current")
    assert reason in choice.reason


@pytest.mark.parametrize("target", KERNELS)
@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_a_recipe_runs_where_its_name_does(machine, target):
    written = {
        "delayed": Recipe(),
        "current": Recipe("current"),
        "block": Recipe("block"),
        "mxfp8": Recipe("mx"),
    }
    for name, recipe in written.items():
        for precision in "auto", "fp8":
            both = (choose(precision, "auto", r, machine, target=target) for r in (name, recipe))
            assert len({choice.label for choice in both}) == 1


def test_the_default_recipe_has_kernels_in_a_gpt_and_says_why_not_in_a_converted_layer():
    ask = {"recipe": Recipe(), "machine": MACHINES["H100"]}
    assert choose(**ask).engine == "te"
    assert "Recipe('current', ...)" in choose(**ask, target="linear").reason
