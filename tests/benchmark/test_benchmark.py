"""The benchmark's bookkeeping, with a stand-in for the process that needs a GPU."""

import json
import sys

import pytest

import helpers
from helpers import benchmark
from helpers.__main__ import main
from helpers.benchmark import runner
from helpers.benchmark.cases import LLAMA_SIZES
from helpers.benchmark.llama import random_llama
from helpers.benchmark.worker import time_by_kind

# Each turn takes longer than the one before, by DRIFT of a first turn, as on a card that warms.
WORKER = """
import json, pathlib, sys
case, log = json.loads(sys.argv[1])["case"], pathlib.Path(sys.argv[0]).with_name("turns")
if case == "fp8-te":
    print('@row {"status": "out of memory"}')
    sys.exit()
print("a library's chatter")
print("@ready", flush=True)
for line in sys.stdin:
    if case in sys.argv[0].split("crash=")[-1].removesuffix(".py").split():
        sys.exit("Segmentation fault")
    turns = log.read_text().split() if log.exists() else []
    log.write_text(" ".join([*turns, case + "+profile" * bool(json.loads(line))]))
    ms, mib = (10, 1000) if case == "bf16-compiled" else (8, 600)
    if "trainer-" in sys.argv[1]:
        ms, mib = {"bf16-eager": (20, 2000), "bf16-liger": (9, 1200)}.get(case, (ms, mib))
    ms *= 1 + len(turns) * DRIFT
    off = {"fp32-gradients": 0, "fp8-broken": BROKEN_BY, "fp8-torchao": -5}.get(case, 0.5)
    row = dict(status="ok", step_ms=ms, step_ms_min=ms, step_ms_max=ms, peak_mib=mib, loss=1)
    print("@row", json.dumps(row | {"gradients": {"w": [3 + off, 4]}}), flush=True)
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "default_device", lambda: "cuda")

    def run(*arguments, crash="nothing", broken_by="5", drift="0"):
        script = tmp_path / f"crash={crash}.py"
        script.write_text(WORKER.replace("BROKEN_BY", broken_by).replace("DRIFT", drift))
        monkeypatch.setattr(runner, "COMMAND", [sys.executable, str(script)])
        return main(["bench", "--out", str(tmp_path / "out.json"), "--sizes", "mini", *arguments])

    run.file = tmp_path / "out.json"
    run.turns = lambda: (tmp_path / "turns").read_text().split()
    run.rows = lambda: {row["case"]: row for row in json.loads(run.file.read_text())["rows"]}
    return run


@pytest.mark.parametrize("jobs", ["1", "3"])
def test_rows_carry_ratios_and_out_of_memory_is_a_result(bench, jobs):
    assert bench("--cases", "fp8-fused", "fp8-te", "--jobs", jobs) == 0
    rows = bench.rows()
    assert (rows["fp8-fused"]["speedup"], rows["fp8-fused"]["memory_change"]) == (1.25, -0.4)
    assert (rows["fp8-te"]["status"], rows["fp8-te"]["step_ms"]) == ("out of memory", None)
    assert json.loads(bench.file.read_text())["environment"]["torch"]


@pytest.mark.parametrize("jobs", ["1", "9"])
def test_the_baseline_surrounds_each_case_so_that_a_warming_card_favours_none(bench, jobs):
    cases = ["fp32", "fp8-fused", "fp8-fused-8bit"]
    bench("--cases", *cases, "--jobs", jobs, drift="0.1")
    turns, rows = bench.turns(), bench.rows()
    assert turns[2:-1:2] == cases and turns[1:-1:2] == ["bf16-compiled"] * 4
    assert turns[-1] == "bf16-compiled+profile"
    assert rows["fp32"]["step_ms"] < rows["fp8-fused"]["step_ms"] < rows[cases[2]]["step_ms"]
    assert [rows[case]["speedup"] for case in cases] == [1.25] * 3


def test_a_case_with_wrong_gradients_gets_no_speed_and_fails_the_run(bench):
    assert bench("--cases", "fp8-fused", "fp8-torchao") == 1
    good, bad = (bench.rows()[case] for case in ("fp8-fused", "fp8-torchao"))
    assert (good["status"], good["gradient_error"]) == ("ok", 0.1) and "gradients" not in good
    assert (bad["status"], bad["gradient_error"], bad["speedup"]) == ("wrong gradients", 1, None)


def test_the_broken_case_must_fail_its_check(bench):
    assert bench("--cases", "fp8-broken") == 0
    assert bench.rows()["fp8-broken"]["status"] == "wrong gradients"
    assert bench("--cases", "fp8-broken", broken_by="0") == 1


def test_without_exact_gradients_the_rows_say_that_they_are_not_checked(bench, capsys):
    bench("--cases", "fp8-fused", crash="fp32-gradients")
    assert bench.rows()["fp8-fused"]["gradient_error"] is None
    assert "gradients not checked" in capsys.readouterr().out


def test_a_baseline_that_crashes_leaves_the_cases_without_ratios(bench):
    assert bench("--cases", "fp8-fused", "fp32", crash="bf16-compiled") == 1
    assert [(row["status"], row["speedup"]) for row in bench.rows().values()] == [
        ("ok", None),
        ("failed", None),
        ("ok", None),
    ]


def test_a_split_run_adds_rows_and_times_the_baseline_again(bench):
    bench("--cases", "fp8-fused")
    bench("--cases", "fp32")
    rows = bench.rows()
    assert (
        rows["fp32"]["sitting"] == rows["bf16-compiled"]["sitting"] != rows["fp8-fused"]["sitting"]
    )


def test_a_crash_is_reported_and_destroys_no_result(bench, capsys):
    bench("--cases", "fp8-fused")
    before = bench.rows()["fp8-fused"]
    assert bench("--cases", "fp8-fused", "fp32", crash="fp8-fused") == 1
    assert "Segmentation fault" in capsys.readouterr().err
    assert bench.rows()["fp8-fused"]["step_ms"] == bench.rows()["fp32"]["step_ms"] == 8
    assert bench.rows()["fp8-fused"] == before


@pytest.mark.parametrize("content", ['{"rows": [], "environment": {"device": "L4"}}', "notes"])
def test_another_file_is_never_overwritten(bench, capsys, content):
    bench.file.write_text(content)
    assert bench() == 1
    assert "Choose another --out" in capsys.readouterr().err and bench.file.read_text() == content


@pytest.mark.parametrize("arguments", [["--cases", "fp9"], ["--sizes", "big"], ["--jobs", "0"]])
def test_bad_arguments_get_one_line(bench, capsys, arguments):
    assert bench(*arguments) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1 and not bench.file.exists()


def test_without_a_gpu_it_points_to_the_recorded_results(monkeypatch, capsys):
    monkeypatch.setenv("FP8_COURSE_DEVICE", "cpu")
    assert main(["bench"]) == 1
    assert "needs a CUDA GPU" in capsys.readouterr().err


def test_kernels_are_sorted_by_what_they_do():
    kinds = time_by_kind(
        [
            ("nvjet_sm90_qqtst_128x128", 1000),
            ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop", 2000),
            ("triton_poi_fused__scaled_dot_product_cudnn_attention_backward_cat", 300),
            ("cast_tile", 200),
            ("multi_tensor_apply_kernel<FusedAdamMathFunctor>", 4000),
            ("vectorized_elementwise_kernel<add>", 100),
        ]
    )
    assert list(kinds.values()) == [2.0, 1.0, 4.0, 0.5, 0.1]


def test_sizes_are_named_by_their_shape():
    assert helpers.get_size("mini", dropout=0).name == "mini"
    assert helpers.get_size("mini", batch=2).name == "width 384, 6 layers, 2 x 256 tokens"


def test_llama_sizes_get_their_own_cases_beside_the_gpt_s(bench, capsys):
    assert bench("--sizes", "mini", "llama-8b-lora", "--cases", "fp32", "bf16-liger") == 0
    rows = json.loads(bench.file.read_text())["rows"]
    assert [(row["size"], row["case"]) for row in rows] == [
        ("mini", "fp32"),
        ("mini", "bf16-compiled"),
        ("llama-8b-lora", "bf16-compiled"),
        ("llama-8b-lora", "bf16-liger"),
    ]
    assert rows[3].keys() == rows[0].keys() and rows[3]["speedup"] == 1.25
    assert bench("--sizes", "llama-1b", "--cases", "fp32") == 1
    assert "fp8-torchao" in capsys.readouterr().err


@pytest.mark.parametrize("jobs", ["1", "9"])
def test_under_trainer_the_fastest_way_to_run_bf16_is_the_baseline(bench, jobs):
    assert bench("--sizes", "trainer-1b", "--cases", "fp8-fused", "--jobs", jobs) == 0
    ratios = {case: (row["speedup"], row["memory_change"]) for case, row in bench.rows().items()}
    assert ratios == {
        "bf16-eager": (0.45, 0.6667),
        "bf16-compiled": (0.9, -0.1667),
        "bf16-liger": (1, 0),
        "fp8-fused": (1.125, -0.5),
    }
    assert bench.turns()[-3:] == ["bf16-liger", "fp8-fused", "bf16-liger"]
    assert bench("--sizes", "trainer-1b", "--cases", "nf4-qlora") == 1  # it needs LoRA


@pytest.mark.parametrize(
    ("name", "weights"), [("llama-1b", 1_235_814_400), ("llama-8b", 8_030_261_248)]
)
def test_the_llamas_have_as_many_weights_as_the_published_ones(name, weights):
    model = random_llama(LLAMA_SIZES[name], "meta")
    model.tie_weights()  # transformers 5.0 leaves this out on the meta device
    assert model.num_parameters() == weights


def test_a_copy_of_several_tensors_is_no_part_of_the_optimizer():
    copy = "multi_tensor_apply_kernel<TensorListMetadata<2>, at::native::Copy<int, int> >"
    assert time_by_kind([(copy, 1000)])["other"] == 1
