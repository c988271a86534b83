"""The GPT's training loop, and its checkpoints. Start at `loop`."""
