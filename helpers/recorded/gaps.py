"""How far each recorded run's held-out loss is from that of the BF16 run with the same seed."""

import pandas as pd

from helpers.recorded import Result

SCORES = ["trained", "saved", "saved_bf16", "exported"]


def fine_tuning_gaps(result: Result) -> pd.DataFrame:
    """A row for each setting, case and seed. A gap of 0.01 is a loss 1% above BF16's.

    `kept` is the share of BF16's fall in loss that the saved model has.
    """
    losses = pd.DataFrame(result["rows"]).set_index(["setting", "case", "seed"])[SCORES]
    plain = losses.xs("bf16", level="case").reindex(losses.index.droplevel("case"))
    plain.index, start = losses.index, result["start"]["saved"]
    kept = (start - losses["saved"]) / (start - plain["saved"])
    return (losses / plain - 1).assign(loss=losses["saved"], kept=kept)
