import itertools

import numpy as np
import pandas as pd
import pytest

import helpers
from benchmarks import record, report
from benchmarks.experiments import convergence, fine_tuning, single_pass
from benchmarks.experiments.llama_convergence import from_scratch_gaps
from helpers import recorded
from helpers.benchmark import earlier_rows
from helpers.benchmark.cases import BASELINE, BF16_WAYS, BROKEN, CASES, LLAMA_SIZES, TRAINER_SIZES
from helpers.benchmark.gradients import MOST_ERROR
from helpers.errors import CourseError
from helpers.hub import smollm
from helpers.recorded.gaps import SCORES, fine_tuning_gaps


def rows_of(size):
    return {case: row for (case, name), row in report.benchmark().items() if name == size}


def speed_and_memory(size):
    rows = rows_of(size)
    return [{case: row[key] for case, row in rows.items()} for key in ("speedup", "peak_mib")]


@pytest.fixture
def trial(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8_COURSE_RECORDED", str(tmp_path))
    rows = [{"case": "a", "loss": 1}, {"case": "b", "loss": 2}]
    recorded.save({"steps": 5, "rows": rows}, recorded.path_of("trial"))
    return rows


@pytest.mark.parametrize("name", sorted(p.stem for p in recorded.path_of("").parent.glob("*.json")))
def test_every_result_is_from_an_h100_and_has_a_command(name):
    assert name in [*record.names(), "benchmark"]
    assert recorded.load(name).label.startswith("recorded on NVIDIA H100")


@pytest.mark.parametrize("size", [*report.SIZES, *LLAMA_SIZES])
def test_all_cases_of_a_size_come_from_one_run(size):
    rows = [row for row in recorded.load("benchmark")["rows"] if row["size"] == size]
    assert len(rows) > 5 and len({row["sitting"] for row in rows}) == 1


@pytest.mark.parametrize("size", [*report.SIZES, *LLAMA_SIZES])
def test_only_the_broken_case_fails_the_check_of_its_gradients(size):
    rows, cases = report.benchmark(), LLAMA_SIZES[size].cases if size in LLAMA_SIZES else CASES
    errors = {case: rows[case, size]["gradient_error"] for case in cases}
    assert errors.pop(BROKEN) > 1.5 * MOST_ERROR and rows[BROKEN, size]["speedup"] is None
    assert max(errors.values()) < MOST_ERROR / 2
    assert errors[BASELINE] < 0.05 and errors.get("fp32", 0) < 1e-3


def test_the_single_pass_shows_what_the_course_says_of_it():
    result = recorded.load("single_pass")
    runs = {(row["case"], row["seed"]) for row in result["rows"]}
    assert runs == set(itertools.product(single_pass.CASES, single_pass.SEEDS))
    gaps = single_pass.gaps(result).set_index(["scored", "case"]).drop("bf16-te", level="case")
    assert (gaps.margin < 0.0025).all() and (gaps.gap > gaps.margin).all()
    assert ((gaps.gap - 0.0025).abs() < gaps.margin).all()
    assert gaps.gap["FP8"].between(0.003, 0.004).all()
    assert (gaps.gap["BF16"] / gaps.gap["FP8"]).between(0.4, 0.6).all()


@pytest.mark.parametrize("check", [{"gradient_error": None}, {}], ids=["no FP32", "released"])
def test_the_report_takes_a_row_whose_gradients_were_not_checked(trial, check):
    row = {"size": "mini", "case": "fp8-fused", "status": "ok"} | check
    recorded.save({"rows": [row]}, recorded.path_of("benchmark"))
    assert "| `fp8-fused` | not checked | – |" in report.gradients()


@pytest.mark.parametrize("size", report.SIZES)
def test_tes_other_split_changes_only_the_time_of_its_other_kernels(size):
    rows = report.benchmark("te_split")
    usual, split = rows["fp8-te", size], rows["fp8-te-split", size]
    assert split["peak_mib"] == pytest.approx(usual["peak_mib"], abs=1)
    assert split["gradient_error"] == pytest.approx(usual["gradient_error"], abs=0.002)
    assert split["profile_ms"].pop("other") < 0.6 * usual["profile_ms"].pop("other")
    assert split["profile_ms"] == pytest.approx(usual["profile_ms"], rel=0.05)


def test_a_saved_result_comes_back_with_its_source(trial):
    result = recorded.load("trial")
    assert result["rows"] == trial
    assert result.label == recorded.live({}).label.replace("measured", "recorded", 1)


def test_an_older_file_s_lean_gpt_cases_get_their_new_names(trial):
    rows = [{"size": size, "case": "fp8-fused-lean"} for size in ("wide", "llama-8b")]
    recorded.save({"rows": rows}, path := recorded.path_of("trial"))
    for read in recorded.load("trial")["rows"], earlier_rows(path):
        assert [row["case"] for row in read] == ["fp8-fused-8bit", "fp8-fused-lean"]
    recorded.save({"size": "mini", "rows": [{"case": "bf16-lean"}]}, path)
    assert recorded.load("trial")["rows"] == [{"case": "bf16-8bit"}]


def test_a_missing_result_names_its_command(trial):
    with pytest.raises(CourseError, match="python -m benchmarks record fusion"):
        recorded.load("fusion")


def test_cases_measured_again_replace_only_their_own_rows(trial):
    def measure(cases=("a", "b"), steps=5):
        return {"steps": steps, "rows": [{"case": case, "loss": 9} for case in cases]}

    rows = record.measure_again("trial", measure, ["b"])["rows"]
    assert rows == [trial[0], {"case": "b", "loss": 9}]
    assert record.measure_again("new", measure, ["b"]) == measure(["b"])
    gone = record.measure_again("trial", lambda cases=("b",): measure(cases), ["b"])
    assert gone["rows"] == [{"case": "b", "loss": 9}]
    with pytest.raises(CourseError, match="other settings"):
        record.measure_again("trial", lambda cases: measure(cases, steps=6), ["b"])
    with pytest.raises(CourseError, match="recorded whole"):
        record.measure_again("trial", lambda: {}, ["b"])


def test_paired_runs_give_rows_like_the_recorded_ones(monkeypatch):
    monkeypatch.setattr(convergence, "SIZE", "tiny")
    monkeypatch.setattr(convergence, "shakespeare", lambda: helpers.reversal_task(400))
    known = {name: {"precision": name, "engine": "emulated"} for name in ("bf16", "fp8")}
    result = convergence.paired_runs(known, ["fp8"], steps=4, eval_every=2)
    stored = recorded.load("convergence")
    assert result.keys() == stored.data.keys()
    assert [(row["case"], row["seed"]) for row in result["rows"]] == [("fp8", s) for s in range(3)]
    for row in result["rows"]:
        assert row.keys() == stored["rows"][0].keys() and row["val_steps"] == [2, 4]


def test_the_fine_tunes_show_what_the_course_says_of_them():
    gaps = fine_tuning_gaps(recorded.load("fine_tuning")).groupby(["case", "setting"]).mean()
    ours, theirs = gaps.loc["fp8-fused"], gaps.loc["fp8-torchao"]
    assert len(theirs) == 3 and (ours.loc[theirs.index].saved < 0.0025).all()
    assert (ours.saved < 0.005).all() and (ours.exported < 0.0025).all()
    for score in "saved", "saved_bf16":
        assert (ours.loc[theirs.index][score] < theirs[score]).all()
    result = recorded.load("fine_tuning")
    losses = pd.DataFrame(result["rows"]).groupby(["case", "setting"]).saved_bf16.mean()
    falls = result["start"]["saved_bf16"] - losses
    kept = (falls["fp8-fused"] / falls["bf16"])[["100 steps at 5e-6", "100 steps at 2e-5"]]
    assert list(kept.round(2)) == [0.76, 0.9]
    assert (gaps.loc["bf16-no-masters"].kept < 0.15).all()
    assert (gaps.loc["fp32"].saved < 0).all() and (gaps.loc["fp32"].saved_bf16 > 0.003).all()


def test_the_long_run_and_the_second_model_show_what_the_course_says_of_them():
    long, check = (
        fine_tuning_gaps(recorded.load(f"fine_tuning_{name}")).groupby("case").mean()
        for name in ("long", "check")
    )
    assert long.loc["fp8-fused", ["saved", "exported"]].between(0.002, 0.003).all()
    assert long.saved["fp8-torchao"] / long.saved["fp8-fused"] == pytest.approx(2, abs=0.2)
    assert check.saved["fp8-fused"] < 0 < check.saved_bf16["fp8-fused"]


@pytest.mark.parametrize("size", TRAINER_SIZES)
def test_under_trainer_the_cases_are_right_and_face_the_fastest_bf16(size):
    rows = rows_of(size)
    assert len({row["sitting"] for row in rows.values()}) == 1
    assert len({row["step_tokens"] for row in rows.values()}) == 1
    noisy = TRAINER_SIZES[size].lora_dropout  # the reference has none
    for case, row in rows.items():
        assert row["gradient_error"] < MOST_ERROR / (1 if noisy or "nf4" in case else 2)
    assert min(BF16_WAYS, key=lambda case: rows[case]["step_ms"]) == BASELINE
    assert rows["fp8-fused"]["speedup"] > 1 > rows["fp8-torchao"]["speedup"]


def test_the_rivals_under_trainer_do_what_the_course_says_of_them():
    speed, mib = speed_and_memory("trainer-1b")
    assert 0.5 < (speed["bf16-padding-free"] - 1) / (speed["fp8-fused"] - 1) < 0.75
    assert speed["fp8-fused-padding-free"] / speed["fp8-fused"] == pytest.approx(1.09, abs=0.005)
    assert 1.8 < speed["fp8-fused"] / speed["bf16-checkpointing"] < 2
    assert 0.95 * mib["bf16-checkpointing"] < mib["fp8-fused-checkpointing"]
    assert mib["bf16-checkpointing"] < mib["fp8-fused"]
    savings = [1 - mib["fp8-fused"] / mib[case] for case in ("bf16-recompute", "bf16-eager")]
    assert savings == pytest.approx([0.09, 0.39], abs=0.005)


def test_the_rivals_with_lora_do_what_the_course_says_of_them():
    speed, mib = speed_and_memory("trainer-8b-lora")
    qlora, ours = "nf4-qlora-checkpointing", "fp8-fused-checkpointing"
    assert min(mib, key=mib.get) == min(speed, key=speed.get) == qlora
    savings = 1 - mib[qlora] / mib[ours], 1 - mib["fp8-fused"] / mib["bf16-recompute"]
    assert savings == pytest.approx([0.32, 0.42], abs=0.005)
    assert speed[qlora] / speed[ours] == pytest.approx(2 / 5, abs=0.02)
    share = (speed["bf16-padding-free"] - 1) / (speed["fp8-fused"] - 1)
    assert share == pytest.approx(5 / 6, abs=0.02)


def test_the_lean_optimizer_costs_the_speed_that_the_course_says():
    speed, _ = speed_and_memory("llama-8b")
    for lean, plain in ("bf16-lean", BASELINE), ("fp8-fused-lean", "fp8-fused"):
        assert 0.97 <= speed[lean] / speed[plain] < 0.99


def test_te_s_kernels_are_level_with_ours_in_the_short_step():
    te, ours = (report.benchmark()[case, "llama-1b-short"] for case in ("fp8-te", "fp8-fused"))
    assert sum(te["profile_ms"].values()) == pytest.approx(ours["step_ms"], rel=0.05)


def test_gaps_pair_each_run_with_the_bf16_run_of_its_seed():
    losses = {"bf16": [2.0, 4.0, 8.0], "fp8-fused": [2.02, 4.08, 8.24]}
    rows = [
        {"setting": "a", "case": case, "seed": seed} | dict.fromkeys(["loss", *SCORES], loss)
        for case in losses
        for seed, loss in reversed(list(enumerate(losses[case])))
    ]
    result = recorded.live({"rows": rows, "start": {"saved": 10.0}})
    assert list(from_scratch_gaps(result)["fp8-fused"]) == pytest.approx([0.01, 0.02, 0.03])
    gaps = fine_tuning_gaps(result).xs("fp8-fused", level="case").sort_index()
    assert list(gaps.exported) == pytest.approx([0.01, 0.02, 0.03])
    assert list(gaps.kept) == pytest.approx([7.98 / 8, 5.92 / 6, 1.76 / 2])


@pytest.mark.parametrize("lora", [False, True])
def test_a_fine_tune_gives_a_row_like_the_recorded_ones(lora, monkeypatch):
    monkeypatch.setenv("FP8_COURSE_PROFILE", "quick")
    monkeypatch.setattr(fine_tuning, "HELD_OUT", 4)
    monkeypatch.setattr(fine_tuning, "BATCH", 1)
    folder, ids = smollm.locate()[0], np.tile(np.arange(3, 19), (16, 1))
    setting = fine_tuning.Setting(12, 3e-3, lora=lora)
    row = fine_tuning.fine_tune(folder, ids, "a test", setting, "fp8-fused", seed=0)
    assert row.keys() == recorded.load("fine_tuning")["rows"][0].keys()
    assert all(row[score] == pytest.approx(row["saved"], rel=0.02) for score in SCORES)
    assert row["saved"] < 5.5  # an untrained model's loss is ln 384, or 5.95
