"""Two figures to play with. They run in the browser, and need no kernel and no network.

Each output is a picture and a script. The script puts NAME.html in the picture's place, and
NAME.js brings it to life. Where scripts do not run, as on GitHub, the picture stays.
"""

import base64
import io
import json
from collections.abc import Mapping
from dataclasses import asdict
from importlib import resources

import matplotlib.pyplot as plt
from IPython.display import display

from helpers.analysis.memory import FOOTPRINTS, WORKSPACES, parts_mib
from helpers.numerics.formats import FORMATS
from helpers.plots import COLORS, NEUTRALS
from helpers.plots.formats import FIELDS
from helpers.plots.sketch import Sketch
from helpers.sizes import SIZES, VOCABULARY

CASES = {"BF16": "bf16-compiled", "Fused FP8": "fp8-fused"}
# A shadow root hides the picture, and keeps the page's styles apart from the explorer's.
# Without the "data-lm" attribute, JupyterLab would take the arrow keys and Enter for itself.
OUTPUT = """<div class="explorer-{name}" data-lm-suppress-shortcuts="true">
<img alt="{alt}" style="max-width: 100%" src="data:image/png;base64,{png}">
<p><em>This picture stands in for an interactive figure.
To get that, run the notebook from its first cell down to this one.</em></p>
</div>
<script>
for (const host of document.querySelectorAll(".explorer-{name}")) {{
if (host.shadowRoot) continue;
const root = host.attachShadow({{ mode: "open" }}), data = {data};
root.innerHTML = {html};
{script}}}
</script>"""


def bits() -> None:
    """Type a number or click its bits, and see what each format stores."""
    display(bits_output(), raw=True)


def memory() -> None:
    """Slide a GPT's shape and batch, and see its estimated memory during a step, part by part."""
    display(memory_output(), raw=True)


def bits_output() -> dict[str, str]:
    value, sketch = 0.3, Sketch(6.4, 2.1, "The bits of 0.3 in four formats")
    for x, text in (1.0, "sign"), (2.3, "exponent"), (4.2, "mantissa"), (5.8, "stored value"):
        sketch.text((x, 0.2), text)
    for row, fmt in enumerate(FORMATS[name] for name in ("bf16", "e5m2", "e4m3", "e2m1")):
        y, code = 0.6 + 0.4 * row, fmt.encode(value)
        digits, cut = f"{code:0{fmt.bits}b}", 1 + fmt.exponent_bits
        fields = digits[0], digits[1:cut], digits[cut:]
        for x, field, color in zip((1.0, 2.3, 4.2), fields, FIELDS.values(), strict=True):
            sketch.text((x, y), " ".join(field), family="monospace", backgroundcolor=color)
        sketch.text((0.3, y), fmt.name.upper(), color=COLORS[fmt.name], weight="bold")
        sketch.text((5.8, y), f"{fmt.decode(code):.9g}")
    formats = [
        asdict(fmt) | {"bias": fmt.bias, "max": fmt.max, "color": COLORS[fmt.name]}
        for fmt in FORMATS.values()
    ]
    alt = "The bits of 0.3 in four formats. Fewer mantissa bits store it less exactly."
    return output("bits", alt, {"value": value, "formats": formats, "colors": FIELDS})


def memory_output() -> dict[str, str]:
    size = SIZES["wide"]
    parts = [parts_mib(size, case) for case in CASES.values()]
    colors = dict(zip(parts[0], [*NEUTRALS, "#444444"], strict=True))
    _, axes = plt.subplots(figsize=(6.4, 2.6))
    left = [0.0] * len(CASES)
    for part, color in colors.items():
        gib = [case[part] / 1024 for case in parts]
        bars = axes.barh(list(CASES), gib, left=left, label=part, color=color, ec="white")
        left = [start + width for start, width in zip(left, gib, strict=True)]
    axes.bar_label(bars, [f"{total:.1f}" for total in left], padding=3)
    axes.set(xlabel="GiB", ylim=(1.5, -0.5), title=f"Estimated peak memory of size {size.name}")
    axes.legend(loc="upper left", bbox_to_anchor=(1.05, 1))
    data = {
        "shape": asdict(size) | {"vocabulary": VOCABULARY},
        "cases": {label: asdict(FOOTPRINTS[case]) for label, case in CASES.items()},
        "workspaces": WORKSPACES,
        "colors": colors,
    }
    alt = "Estimated peak memory by part. The fused FP8 block saves mostly on activations."
    return output("memory", alt, data)


def output(name: str, alt: str, data: Mapping[str, object]) -> dict[str, str]:
    """An explorer as a cell's output. The current figure is its picture, which `alt` describes."""
    plt.savefig(picture := io.BytesIO(), format="png", dpi=100, bbox_inches="tight")
    plt.close()
    style, body, script = (
        (resources.files(__name__) / file).read_text(encoding="utf-8")
        for file in ("shared.css", f"{name}.html", f"{name}.js")
    )
    html = OUTPUT.format(
        name=name,
        alt=alt,
        png=base64.b64encode(picture.getvalue()).decode(),
        data=json.dumps(data),
        html=json.dumps(f"<style>{style}</style>{body}"),
        script=script,
    )
    return {"text/html": html, "text/plain": alt}
