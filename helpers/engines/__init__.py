"""One layer, computed in several ways from the same parameters. Start at `plain`."""

from helpers.engines.plain import Block


def block_class(engine: str) -> type[Block]:
    """An engine's block. Imported on demand: TE and Triton are slow to load, and may be absent."""
    if engine == "emulated":
        from helpers.engines.emulated import EmulatedBlock

        return EmulatedBlock
    if engine == "te":
        from helpers.engines.te import TEBlock

        return TEBlock
    if engine == "fused":
        from helpers.engines.fused import FusedBlock

        return FusedBlock
    return Block
