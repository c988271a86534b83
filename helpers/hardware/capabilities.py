"""The compute capability, NVIDIA's number for a GPU generation, that each feature needs."""

FP16_CAPABILITY = (7, 0)
BF16_CAPABILITY = (8, 0)  # TF32 and Transformer Engine too
FP8_CAPABILITY = (8, 9)
BLOCK_SCALING_CAPABILITY = (9, 0)
FP4_CAPABILITY = (10, 0)  # MXFP8 too


def dotted(version: tuple[int, ...] | None) -> str:
    return ".".join(map(str, version)) if version else "none"


def too_old(capability: tuple[int, int] | None, needs: tuple[int, int]) -> str:
    """Why a device cannot have a feature, or an empty string."""
    why = f"needs an NVIDIA GPU of compute capability {dotted(needs)} or more"
    return "" if capability and capability >= needs else why
