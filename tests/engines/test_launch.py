"""A launcher goes through Triton only for arguments of a kind that it has not seen."""

from unittest.mock import MagicMock

import torch

from helpers.engines.launch import Launcher


def test_a_variant_is_reused_only_for_the_same_kernel_and_kind_of_arguments():
    launcher, other, x = Launcher(MagicMock()), Launcher(MagicMock()), torch.zeros(8)
    through_triton = launcher.kernel[(1,)]
    variant = through_triton.return_value[2, 1, 1]

    launcher.launch(1, x, 8)
    launcher.launch(2, x[4:], 8)
    variant.assert_called_once_with(x[4:].data_ptr(), 8)

    launcher.launch(1, x[1:], 8)  # off a 16-byte boundary
    launcher.launch(1, x.half(), 8)
    launcher.launch(1, x, 7)
    launcher.launch(1, x, 8, num_warps=8)
    assert (through_triton.call_count, variant.call_count) == (5, 1)

    other.launch(1, x, 8)
    other.kernel[(1,)].assert_called_once()
