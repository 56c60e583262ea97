"""A Hugging Face model on its way in and on its way out."""

import shutil
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def load_tokenizer(name: str) -> Any:
    """The tokenizer of a model on the Hub, or in a folder."""
    return AutoTokenizer.from_pretrained(name)


def load_model(name: str, context: int, lora: peft.LoraConfig | None, **config: Any) -> Any:
    """The model, with adapters if ``lora`` describes some. ``config`` overrides its own settings."""
    # Small updates would be lost on 16-bit weights. The precision option still runs the passes in 16 bits.
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **config)
    positions = getattr(model.config, "max_position_embeddings", None)
    if positions is not None and 0 < positions < context:
        raise ValueError(f"{name} takes at most {positions} tokens at once. Lower --context from {context}.")
    return model if lora is None else peft.get_peft_model(model, lora)


def export(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write a folder that transformers loads without peft. Adapters are merged into ``model``, in place."""
    unfinished = folder.with_name(f"{folder.name}.unfinished")  # A kill must leave no half of a model under the name.
    shutil.rmtree(unfinished, ignore_errors=True)
    if isinstance(model, peft.PeftModel):
        model.save_pretrained(str(unfinished / "adapter"), save_embedding_layers=False)
        model = model.merge_and_unload()
    model.save_pretrained(unfinished)
    tokenizer.save_pretrained(unfinished)
    shutil.rmtree(folder, ignore_errors=True)
    unfinished.rename(folder)
