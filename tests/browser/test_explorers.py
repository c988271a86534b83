"""The explorers' arithmetic in the browser, against ml_dtypes, fractions and the formula."""

import math
import random
from decimal import Decimal, localcontext
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from helpers.analysis import memory
from helpers.numerics.formats import FORMATS
from helpers.plots import explorers
from helpers.sizes import Size

DTYPES = {
    "fp32": np.float32,
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
# Each drives the controls many times in one call, and reads what the reader would see.
READ = """const root = host.shadowRoot, read = (name) => [
    parseInt(root.querySelector(`#${name} .bits`).textContent, 2),
    root.querySelector(`#${name} span`).textContent, root.querySelector("#number").value];"""
TYPE = f"""(host, [name, texts]) => {{ {READ}
    const input = root.querySelector("#number");
    const type = (text) => (input.value = text, input.dispatchEvent(new Event("input")));
    return texts.map((text) => (type(text), read(name)));
}}"""
CLICK = f"""(host, [name, places]) => {{ {READ}
    return places.map((i) => (root.querySelectorAll(`#${{name}} button`)[i].click(), read(name)));
}}"""


def html(name):
    return getattr(explorers, f"{name}_output")()["text/html"]


@pytest.fixture
def explorer(new_page):
    def explorer(name, **options):
        page = new_page(**options)
        page.set_content(f"<!doctype html>{html(name)}")
        return page

    return explorer


def value_of(code, name):
    dtype = np.dtype(DTYPES[name])
    with np.errstate(invalid="ignore"):
        return float(np.array(code, f"u{dtype.itemsize}").view(dtype))


def shows(text, value):
    """Whether a row gives every digit of `value`, or its first twelve and then "…"."""
    number = text.split(" ")[0]
    if "…" not in number:
        return Decimal(number) == Decimal(value)
    with localcontext(prec=12, rounding="ROUND_DOWN"):
        return Decimal(number.replace("…", "")) == +Decimal(value) != Decimal(value)


@pytest.mark.parametrize("name", DTYPES)
def test_clicked_bits_have_the_value_that_ml_dtypes_gives_them(explorer, name):
    width = FORMATS[name].bits
    if width <= 8:  # a Gray code visits every pattern, one flip at a time
        places = [width - (step & -step).bit_length() for step in range(1, 2**width)] + [0]
    else:
        places = random.Random(0).choices(range(width), k=1000)
    seen = explorer("bits").locator(".explorer-bits").evaluate(CLICK, [name, places])
    assert len({code for code, *_ in seen}) >= min(2**width, 500)
    for code, shown, typed in seen:
        value = value_of(code, name)
        if math.isnan(value):
            assert (shown, typed) == ("NaN (not a number)", "NaN")
        else:
            assert Decimal(typed) == Decimal(value), code
            assert shows(shown, value) and shown.endswith("(exact)"), code


@pytest.mark.parametrize("name", FORMATS)
def test_a_typed_number_is_rounded_as_in_python(explorer, name):
    fmt, rng = FORMATS[name], random.Random(0)
    codes = [rng.randrange(fmt.encode(fmt.max)) for _ in range(200)]
    numbers = [(fmt.decode(code) + fmt.decode(code + 1)) / 2 for code in codes]  # ties
    low, high = math.log2(fmt.min_subnormal) - 3, min(math.log2(fmt.max) + 3, 127)
    numbers += [float(np.float32(2 ** rng.uniform(low, high))) for _ in range(300)]
    numbers += [0.0, fmt.min_subnormal / 2, fmt.min_normal, fmt.max, 1e300]
    numbers += [-x for x in numbers]
    host = explorer("bits").locator(".explorer-bits")
    seen = host.evaluate(TYPE, [name, [str(Decimal(x)) for x in numbers]])
    for x, (code, *_) in zip(numbers, seen, strict=True):
        assert code == fmt.encode(x), x
        if name in DTYPES:  # which lack TF32
            top = float(ml_dtypes.finfo(DTYPES[name]).max)
            assert value_of(code, name) == float(DTYPES[name](np.clip(x, -top, top))), x


@pytest.mark.parametrize("name", DTYPES)
def test_digits_beyond_a_float_s_decide_ties_and_exactness(explorer, name):
    fmt, rng, cases = FORMATS[name], random.Random(0), {}
    for code in (rng.randrange(fmt.encode(fmt.max)) for _ in range(100)):
        with localcontext(prec=1000):
            low, high = (Decimal(value_of(each, name)) for each in (code, code + 1))
            tie, hair = (low + high) / 2, Decimal("1e-400")
            cases |= {low: code, low + hair: code, tie - hair: code, tie: code + code % 2}
            cases |= {tie + hair: code + 1, high - hair: code + 1}
    seen = explorer("bits").locator(".explorer-bits").evaluate(TYPE, [name, [*map(str, cases)]])
    for expected, (code, shown, typed) in zip(cases.values(), seen, strict=True):
        stored = value_of(expected, name)
        assert code == expected and shows(shown, stored), typed
        error = abs(Fraction(stored) - Fraction(typed))
        assert shown.endswith("(exact)") == (error == 0), typed
        if error and stored:
            percent, said = float(100 * error / Fraction(typed)), shown.split("(")[1].split("%")[0]
            if percent < 1e-6:
                assert said == "under 0.000001"
            else:
                assert float(said) == pytest.approx(percent, rel=0.05)


@pytest.mark.parametrize(
    ("typed", "name", "shown"),
    [
        ("0.3", "e4m3", "0.3125 (4.2% error)"),
        ("0.3", "fp32", "0.300000011920… (0.000004% error)"),
        (" −448 ", "e4m3", "-448 (exact)"),
        ("+.5E+1", "e4m3", "5 (exact)"),
        ("-0", "e4m3", "-0 (exact)"),
        ("1000", "e4m3", "448 (overflow: clipped)"),
        ("1e-5", "e4m3", "0 (underflow: lost)"),
        ("4294967296", "fp32", "4294967296 (exact)"),
        ("9007199254740993", "fp32", "9.00719925474…e15 (under 0.000001% error)"),
        ("1e-999", "fp32", "0 (underflow: lost)"),
        ("1e999", "fp16", "65504 (overflow: clipped)"),
        ("1e" + "9" * 400, "fp16", "65504 (overflow: clipped)"),
        ("-1e-" + "9" * 400, "fp32", "-0 (underflow: lost)"),
        ("0e999", "fp32", "0 (exact)"),
        ("0." + "0" * 499 + "1e500", "fp32", "1 (exact)"),
        ("1" + "0" * 500 + "e-500", "fp32", "1 (exact)"),
        ("inf", "fp16", "Infinity (exact)"),
        ("-Infinity", "e5m2", "-Infinity (exact)"),
        ("inf", "e4m3", "448 (no infinity: clipped)"),
        ("-inf", "e2m1", "-6 (no infinity: clipped)"),
        ("nan", "e4m3", "NaN (not a number)"),
        ("nan", "e2m1", "nothing (this format has no NaN)"),
    ],
    ids=lambda text: text[:20],
)
def test_what_happened_to_the_number_is_said(explorer, typed, name, shown):
    page = explorer("bits")
    page.fill("#number", typed)
    assert page.inner_text(f"#{name} span") == shown


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("0,3", "A comma"),
        ("65,504", "A comma"),
        ("0x10", "in decimal"),
        ("-0b11", "in decimal"),
        *[(typed, "not a number") for typed in ("1e", ".", "65 504", "1/3", "1.2.3", "<b>")],
        (" ", "Type one such as"),
    ],
)
def test_what_is_no_number_gets_advice_and_no_result(explorer, typed, cause):
    page = explorer("bits")
    page.fill("#number", "")
    page.locator("#number").press_sequentially(typed)
    assert cause in page.inner_text("#problem")
    assert not page.locator(".format:visible, #sum:visible").count()
    page.fill("#number", "2")
    assert not page.inner_text("#problem") and page.is_visible("#sum")


def test_bits_by_keyboard(explorer):
    page = explorer("bits")
    for key in ["Tab"] * 6 + ["ArrowRight", "ArrowRight", "ArrowLeft", "Space"]:
        page.keyboard.press(key)  # E4M3's top exponent bit is worth a factor of 2 ** 8
    assert page.input_value("#number") == str(int(0.3125 * 2**8))
    assert page.inner_text("#e2m1 span") == "6 (overflow: clipped)"


def check_moments(page, peak_parts):
    """Each moment's table must add up to its bars. Returns the moment of each case's peak."""
    peaks_at = {}
    for place, moment in enumerate(page.locator("#moments label").all()):
        moment.locator("input").dispatch_event("click")
        assert page.inner_text("caption") in moment.inner_text()
        cells = [float(text.replace(",", "")) for text in page.locator("td").all_inner_texts()]
        assert cells[6] == cells[7], "at one moment, both cases have the same gradients"
        for case, label in enumerate(moment.locator(".case > :last-child").all_inner_texts()):
            total, column = float(label.split()[-1].replace(",", "")), cells[case::2]
            assert total == pytest.approx(sum(column), abs=0.0351)
            if label.startswith("peak") and peaks_at.setdefault(case, place) == place:
                gib = [mib / 1024 for mib in peak_parts[case].values()]
                assert [total, *column] == pytest.approx([sum(gib), *gib], abs=0.00501)
    return peaks_at[0], peaks_at[1]


def test_memory_is_that_of_the_formula(explorer):
    page, rng, peaks_at = explorer("memory"), random.Random(0), set()
    for _ in range(40):
        shape = {}
        for name in ("width", "layers", "context", "batch", "vocabulary"):
            page.fill(f"#{name}", str(rng.randint(0, int(page.get_attribute(f"#{name}", "max")))))
            shape[name] = int(page.inner_text(f"#{name} + output").replace(",", ""))
        vocabulary = shape.pop("vocabulary")
        size, cases = Size(heads=1, **shape), ("bf16-compiled", "fp8-fused")
        parts = [memory.parts_mib(size, case, vocabulary) for case in cases]
        totals = [memory.peak_mib(size, case, vocabulary) for case in cases]
        peaks_at.add(check_moments(page, parts))
        percent, word = page.inner_text("#saving strong").split("% ")
        change = float(percent) * {"higher": 1, "lower": -1}[word]
        assert change == pytest.approx(100 * (totals[1] / totals[0] - 1), abs=0.0501)
    assert {(0, 0), (2, 2), (0, 2)} <= peaks_at


def test_memory_by_keyboard(explorer):
    page = explorer("memory")
    for key in ["Tab"] * 4 + ["ArrowRight"]:
        page.keyboard.press(key)
    assert "32,768 tokens" in page.inner_text("#saving")
    for key in "Tab", "Tab", "ArrowDown", "ArrowDown":
        page.keyboard.press(key)
    assert page.inner_text("caption") == "Backward ends"


@pytest.mark.parametrize("name", ["bits", "memory"])
@pytest.mark.parametrize("scripts", [True, False])
def test_the_picture_shows_only_where_scripts_do_not_run(explorer, name, scripts):
    page = explorer(name, width=390, java_script_enabled=scripts)
    assert page.locator("img").is_visible() != scripts
    assert page.locator("section").is_visible() == scripts
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_second_copy_leaves_the_first_alone(new_page):
    page = new_page()
    page.set_content(2 * html("bits"))
    page.locator("#number").last.fill("2")
    assert page.locator("#e2m1 span").all_inner_texts() == ["0.5 (67% error)", "2 (exact)"]
