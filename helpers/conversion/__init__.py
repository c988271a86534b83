"""Someone else's model, in FP8. Start at `converter`."""
