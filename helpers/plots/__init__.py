"""The look of the course's figures and tables. Each topic's own plots have a module here."""

import html
from collections.abc import Iterable, Mapping

import matplotlib.pyplot as plt
import pandas as pd
from cycler import cycler
from matplotlib.axis import Axis
from matplotlib.text import Text

# One colour per precision, from Okabe and Ito's palette for colour-blind readers.
COLORS = {
    "fp32": "#555555",
    "tf32": "#999999",
    "bf16": "#0072B2",
    "fp16": "#56B4E9",
    "fp8": "#D55E00",
    "e4m3": "#D55E00",
    "e5m2": "#E69F00",
    "int8": "#000000",
    "fp4": "#009E73",
    "e2m1": "#009E73",
    "nvfp4": "#009E73",
    "mxfp4": "#CC79A7",
}
# For series that are not precisions.
NEUTRALS = ["#332288", "#882255", "#999933", "#44AA99", "#777777"]
BROKEN = NEUTRALS[1]  # a run that is there to be seen failing
# Kinds of kernel. The benchmark counts norms and GELUs with the casts, which are fused into them.
KERNEL_COLORS = {
    "attention": NEUTRALS[3],
    "matmul": "#999999",
    "norm": NEUTRALS[0],
    "GELU": NEUTRALS[1],
    "FP8 cast, transpose": COLORS["fp8"],
    "casts, norms, GELU": NEUTRALS[0],
    "optimizer": "#444444",
    "other": NEUTRALS[2],
}
NO_MATH = "tex2jax_ignore mathjax_ignore"  # HTML classes: Jupyter typesets what lies between two $


def use_style() -> None:
    plt.rcParams.update(
        {
            "figure.figsize": (8, 3.4),
            "figure.dpi": 100,
            "figure.constrained_layout.use": True,
            "figure.titlesize": 11,
            "font.size": 10,
            "axes.titlesize": 10.5,
            "axes.titlelocation": "left",
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.prop_cycle": cycler(color=NEUTRALS),
            "axes.axisbelow": True,
            "grid.alpha": 0.25,
            "legend.frameon": False,
            "legend.fontsize": 9,
        }
    )


def show() -> None:
    """Show the figure with its words as written. Matplotlib reads "$a$" in a name as a formula."""
    figure = plt.gcf()
    for axis in figure.findobj(Axis):
        axis.get_ticklabels()  # fills them in
    for text in figure.findobj(Text):
        words = text.get_text()
        if text.get_wrap():  # wrapping ignores parse_math
            text.set_text(words.replace("$", r"\$"))
        elif "$" in words and not words.startswith("$\\mathdefault"):  # as on a logarithmic axis
            text.set_parse_math(False)
    plt.show()


def table(
    rows: pd.DataFrame | Iterable[object], caption: str, formats: Mapping[str, str] | None = None
) -> None:
    """Show a DataFrame, or a list of dicts, under a caption that says what ran and where.

    `formats` maps a column to a pattern such as "{:.1%}". Other floats get four digits.
    """
    from IPython.display import display

    frame = pd.DataFrame(rows)
    shown = frame.astype(object)
    for column in frame:
        pattern = (formats or {}).get(str(column))
        shown[column] = [cell_text(value, pattern) for value in frame[column].tolist()]
    index = not isinstance(frame.index, pd.RangeIndex)
    text = f"{caption}\n{shown.to_string(index=index)}"
    page = shown.to_html(index=index, border=0, classes=NO_MATH if "$" in text else None)
    page = page.replace("<thead>", f"{html_caption(caption)}\n<thead>", 1)
    display({"text/html": page, "text/plain": text}, raw=True)


def html_caption(text: str) -> str:
    text = html.escape(text, quote=False)
    return f'<caption style="caption-side: top; text-align: left">{text}</caption>'


def cell_text(value: object, pattern: str | None) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return "–"
    if pattern is None and isinstance(value, float):
        pattern = "{:,.0f}" if 1e4 <= abs(value) < 1e7 else "{:.4g}"
    return (pattern or "{}").format(value)
