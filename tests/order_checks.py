"""peft, compilation and checkpointing, before or after `convert`. See also `llama_ranks`."""

import warnings

import pytest
import torch
from llama_checks import loss_and_grads, small, tokens, with_lora
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import helpers
from helpers.analysis.measure import relative_error
from helpers.hub import enable_checkpointing


def layers_of(model):
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def checkpointed(model):
    enable_checkpointing(model)
    return model


def wrapped_in_checkpoints(model):
    model.config.use_cache = False  # or the repeated forward pass would add to the cache again
    layers_of(model)[0] = checkpoint_wrapper(layers_of(model)[0])
    return model


def compiled_by_layer(model):
    layers_of(model)[0].compile(backend="aot_eager")
    return model


STEPS = {
    "checkpoint": checkpointed,
    "wrapper": wrapped_in_checkpoints,
    "compile": lambda model: torch.compile(model, backend="eager"),
    "layers": compiled_by_layer,
    "peft": with_lora,
}
ORDERS = [
    *(f"{step} convert" for step in ("checkpoint", "wrapper", "compile", "layers")),
    "convert peft",
    "convert wrapper",
    "convert checkpoint peft layers",
    "layers checkpoint peft convert",
]


class OrderChecks:
    @pytest.mark.parametrize("fuse", [False, True])
    @pytest.mark.parametrize("order", ORDERS)
    def test_any_order_gives_the_usual_order_s_gradients(self, order, fuse):
        def convert(model):
            return helpers.convert(model, engine="auto" if fuse else self.engine, fuse=fuse)[0]

        def gradients(model):
            return torch.cat([grad.flatten() for grad in loss_and_grads(model, ids)[1].values()])

        torch.compiler.reset()
        ids = tokens(self.device)
        model, plain = (small(device=self.device, num_hidden_layers=1) for _ in range(2))
        plain = with_lora(plain) if "peft" in order else plain
        with warnings.catch_warnings(action="ignore"):
            for step in order.split():
                model = STEPS.get(step, convert)(model)
                found = gradients(model)  # so that stale compiled code would show
        unconverted = relative_error(found, gradients(plain))
        assert relative_error(found, gradients(convert(plain))) < unconverted / 4
