"""Models from Hugging Face: download one, find it in the cache, or build it without weights."""

from __future__ import annotations

import copy
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import torch

from helpers.data.corpus import offline
from helpers.errors import UnavailableError

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

T = TypeVar("T")


def fetch(name: str, download: Callable[[], T], instead: str) -> T | None:
    """What `download` returns. Or None, after saying why, and what is used instead."""
    why = "FP8_COURSE_PROFILE is quick"
    if os.environ.get("FP8_COURSE_PROFILE") != "quick":
        try:
            return download()
        except UnavailableError:
            raise
        except Exception as error:  # the hub, its HTTP client and a torn file each have their own
            why = f"the download failed with {type(error).__name__}; check the network and the disk"
            why = "it is not cached, and FP8_COURSE_OFFLINE is set" if offline() else why
    print(f"{name} was not loaded ({why}).\n{instead}")
    return None


def cached_folder(repository: str) -> str:
    """Loading by name would go online for the client's own metadata, even with local_files_only."""
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache(repository, "model.safetensors")
    if not isinstance(weights, str):
        raise FileNotFoundError(repository)
    return os.path.dirname(weights)


def on_meta(config: PretrainedConfig, **settings: object) -> PreTrainedModel:
    """The causal language model that `config` describes, with shapes and no values."""
    with quiet_transformers() as transformers, torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation="eager", trust_remote_code=False, **settings
        )
    model.tie_weights()  # transformers 5.0 leaves this out on the meta device
    return model


def enable_checkpointing(model: PreTrainedModel, *, reentrant: bool = False) -> None:
    """Activation checkpointing. transformers 5.0 has only the old name, and 6 only the new one."""
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": reentrant})


@contextmanager
def quiet_transformers() -> Iterator[ModuleType]:
    """The transformers package, without its progress bars, advice and warnings for a while."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            try:
                import transformers
            except ImportError as error:
                raise UnavailableError(
                    f"Pretrained models need transformers ({error}). Run: pip install transformers"
                ) from None
            bars = transformers.logging.is_progress_bar_enabled()
            transformers.logging.disable_progress_bar()
            try:
                yield transformers
            finally:
                if bars:
                    transformers.logging.enable_progress_bar()
    finally:
        logging.disable(disabled)
