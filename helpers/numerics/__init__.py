"""Number formats, scales and recipes: what rounding does to a tensor. Start at `formats`."""
