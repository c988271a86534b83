"""How fast would TE be without its slow split of Q, K and V? The benchmark, with one more case.

From 2.19 to at least 2.21, TE takes Q, K and V from one tensor with three calls of `select`. For
each, autograd fills a tensor of the full size with zeros and copies a gradient in. Then it adds
the three. TE's other way, which it uses with rotary positions or grouped keys, avoids all that.
"""

from typing import Any

from helpers.benchmark import describe
from helpers.benchmark.cases import GPT_SIZES, TE_SPLIT
from helpers.benchmark.comparison import compare_cases
from helpers.sizes import SIZES

COMPARED = ("fp8-te", *TE_SPLIT, "fp8-fused")


def measure() -> dict[str, Any]:
    rows = []
    for row in compare_cases({SIZES[name]: COMPARED for name in GPT_SIZES}, repeats=5, together=20):
        print(describe(row), flush=True)
        rows.append(row)
    return {"rows": rows}
