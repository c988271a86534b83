"""The parts of `assess`. Start at `verdict`, which gathers what the others find."""
