"""Healthy runs of tiny `transformers` models, each used as its documentation says. Nothing is downloaded."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from brain_core import Brain, Stage

Fields = dict[str, Tensor]
Config = dict[str, Any]

EPOCHS, BATCH_SIZE, TRAIN_BATCHES, VALID_BATCHES = 2, 4, 6, 2
# CLIP takes an end token of 2 for the mark of an old configuration, and MPNet always pads with 1.
BOS, PAD, MASK, EOS, FIRST_WORD, VOCABULARY = 0, 1, 2, 3, 4, 64
IGNORED, CLASSES, SIDE, MELS, FRAMES = -100, 3, 16, 8, 32


def draw(low: int, high: int) -> int:
    return int(torch.randint(low, high, ()))


def words(fewest: int = 4, most: int = 13) -> Tensor:
    return torch.randint(FIRST_WORD, VOCABULARY, (draw(fewest, most + 1),))


def text() -> Fields:
    ids = torch.cat([torch.tensor([BOS]), words(), torch.tensor([EOS])])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def image() -> Fields:
    return {"pixel_values": torch.randn(3, SIDE, SIDE)}


def waveform() -> Fields:
    samples = torch.randn(draw(500, 800))
    return {"input_values": samples, "attention_mask": torch.ones(len(samples), dtype=torch.long)}


def spectrogram() -> Fields:
    """A window of fixed length, as Whisper's feature extractor gives."""
    return {"input_features": torch.randn(MELS, FRAMES)}


def causal_text() -> Fields:
    example = text()
    return {**example, "labels": example["input_ids"].clone()}


def masked_text() -> Fields:
    example = text()
    ids = example["input_ids"]
    hidden = (torch.rand(len(ids)) < 0.15) & (ids >= FIRST_WORD)
    hidden[draw(1, len(ids) - 1)] = True
    return {**example, "input_ids": ids.masked_fill(hidden, MASK), "labels": ids.masked_fill(~hidden, IGNORED)}


def tagged_text() -> Fields:
    example = text()
    ids = example["input_ids"]
    return {**example, "labels": (ids % CLASSES).masked_fill(ids < FIRST_WORD, IGNORED)}


def answered_text() -> Fields:
    example = text()
    start, end = torch.randint(1, len(example["input_ids"]) - 1, (2,)).sort().values
    return {**example, "start_positions": start, "end_positions": end}


def with_class(inputs: Callable[[], Fields]) -> Callable[[], Fields]:
    return lambda: {**inputs(), "labels": torch.randint(CLASSES, ())}


def with_target_text(inputs: Callable[[], Fields]) -> Callable[[], Fields]:
    return lambda: {**inputs(), "labels": torch.cat([words(3, 8), torch.tensor([EOS])])}


def transcribed_waveform() -> Fields:
    return {**waveform(), "labels": words(2, 6)}


def segmented_image() -> Fields:
    return {**image(), "labels": torch.randint(CLASSES, (SIDE, SIDE))}


def captioned_image() -> Fields:
    return {**text(), **image()}


def fixed_captioned_image() -> Fields:
    """SigLIP's processor pads every caption to one length, and gives no mask."""
    ids = text()["input_ids"]
    return {"input_ids": torch.nn.functional.pad(ids, (0, 16 - len(ids)), value=PAD), **image()}


def collate(examples: list[Fields]) -> Fields:
    """Pad on the right to the batch's longest example: tokens with theirs, labels with -100, and all else with 0."""
    batch = {}
    for key in examples[0]:
        rows = [example[key] for example in examples]
        padding = {"input_ids": PAD, "labels": IGNORED}.get(key, 0)
        batch[key] = pad_sequence(rows, batch_first=True, padding_value=padding) if rows[0].ndim else torch.stack(rows)
    return batch


TOKENS: Config = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
LABELS: Config = {"num_labels": CLASSES}
STACK: Config = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
BLOCKS = STACK | {"intermediate_size": 32}
TEXT = TOKENS | BLOCKS | {"max_position_embeddings": 32}
LLAMA = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
EXPERTS = LLAMA | {"num_experts_per_tok": 2, "output_router_logits": True}
MAMBA = TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}
MAMBA2 = MAMBA | {"num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 8}
JAMBA = EXPERTS | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
DISTILBERT = TOKENS | STACK | {"hidden_dim": 32, "max_position_embeddings": 32}
MODERNBERT = TEXT | {"cls_token_id": BOS, "sep_token_id": EOS, "local_attention": 8}
T5 = TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": PAD}
SWITCH = T5 | {"num_decoder_layers": 2, "num_experts": 4, "num_sparse_encoder_layers": 1}
SWITCH |= {"num_sparse_decoder_layers": 1}
SEQ2SEQ = TOKENS | {"d_model": 16, "decoder_start_token_id": BOS}
for half in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 32}
BART = SEQ2SEQ | {"max_position_embeddings": 32}
WHISPER = SEQ2SEQ | {"num_mel_bins": MELS, "max_source_positions": FRAMES // 2, "max_target_positions": 32}
WHISPER |= {"begin_suppress_tokens": None}
VIT = BLOCKS | {"image_size": SIDE, "patch_size": 4}
MAE = VIT | {f"decoder_{key}": value for key, value in BLOCKS.items()}
STAGES = LABELS | {"hidden_sizes": [8, 16], "depths": [1, 1]}
SWIN = LABELS | {"image_size": SIDE, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2]}
SEGFORMER = STAGES | {"num_encoder_blocks": 2, "sr_ratios": [2, 1], "patch_sizes": [3, 3], "strides": [2, 2]}
SEGFORMER |= {"num_attention_heads": [1, 2], "mlp_ratios": [2, 2], "decoder_hidden_size": 16}
# Only the variant with layer normalisation in its convolutions is documented to take an attention mask.
WAV2VEC = TOKENS | BLOCKS | {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "mask_time_length": 2}
WAV2VEC |= {"conv_dim": [8, 8], "conv_kernel": [10, 4], "conv_stride": [5, 4], "ctc_loss_reduction": "mean"}
WAV2VEC |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
TOWERS: Config = {"text_config": TEXT, "vision_config": VIT}

# For each class of `transformers`: its configuration, and what makes one example.
MODELS: dict[str, tuple[Config, Callable[[], Fields]]] = {
    # Causal language models: attention, mixtures of experts, state spaces and recurrence.
    "GPT2LMHeadModel": (TOKENS | STACK | {"n_positions": 32}, causal_text),
    "GPTNeoXForCausalLM": (TEXT, causal_text),
    "OPTForCausalLM": (TOKENS | STACK | {"ffn_dim": 32, "max_position_embeddings": 32}, causal_text),
    "BloomForCausalLM": (TOKENS | STACK, causal_text),
    "FalconForCausalLM": (TOKENS | STACK, causal_text),
    "LlamaForCausalLM": (LLAMA, causal_text),
    "MistralForCausalLM": (LLAMA | {"sliding_window": 4}, causal_text),
    "Qwen3ForCausalLM": (LLAMA, causal_text),
    "Gemma2ForCausalLM": (LLAMA | {"sliding_window": 4, "query_pre_attn_scalar": 8}, causal_text),
    "PhiForCausalLM": (TEXT, causal_text),
    "MixtralForCausalLM": (EXPERTS | {"num_local_experts": 4}, causal_text),
    "Qwen3MoeForCausalLM": (EXPERTS | {"num_experts": 8, "moe_intermediate_size": 16}, causal_text),
    "OlmoeForCausalLM": (EXPERTS | {"num_experts": 4}, causal_text),
    "MambaForCausalLM": (MAMBA, causal_text),
    "Mamba2ForCausalLM": (MAMBA2, causal_text),
    "JambaForCausalLM": (JAMBA, causal_text),
    "RwkvForCausalLM": (TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "context_length": 32}, causal_text),
    # Masked language models.
    "BertForMaskedLM": (TEXT, masked_text),
    "RobertaForMaskedLM": (TEXT, masked_text),
    "AlbertForMaskedLM": (TEXT | {"embedding_size": 8}, masked_text),
    "ModernBertForMaskedLM": (MODERNBERT, masked_text),
    # Classifiers of sequences, tokens and spans.
    "BertForSequenceClassification": (TEXT | LABELS, with_class(text)),
    "DistilBertForSequenceClassification": (DISTILBERT | LABELS, with_class(text)),
    "Qwen2ForSequenceClassification": (LLAMA | LABELS, with_class(text)),
    "ElectraForTokenClassification": (TEXT | LABELS | {"embedding_size": 8}, tagged_text),
    "DebertaV2ForTokenClassification": (TEXT | LABELS | {"relative_attention": True}, tagged_text),
    "MPNetForQuestionAnswering": (TEXT, answered_text),
    # Encoder-decoders.
    "T5ForConditionalGeneration": (T5, with_target_text(text)),
    "SwitchTransformersForConditionalGeneration": (SWITCH, with_target_text(text)),
    "BartForConditionalGeneration": (BART, with_target_text(text)),
    "MarianMTModel": (BART | {"decoder_start_token_id": PAD}, with_target_text(text)),
    "PegasusForConditionalGeneration": (BART | {"decoder_start_token_id": PAD}, with_target_text(text)),
    "WhisperForConditionalGeneration": (WHISPER, with_target_text(spectrogram)),
    # Vision.
    "ViTForImageClassification": (VIT | LABELS, with_class(image)),
    "SwinForImageClassification": (SWIN | {"window_size": 4}, with_class(image)),
    "ResNetForImageClassification": (STAGES | {"embedding_size": 8, "layer_type": "basic"}, with_class(image)),
    "ConvNextForImageClassification": (STAGES | {"num_stages": 2}, with_class(image)),
    "SegformerForSemanticSegmentation": (SEGFORMER, segmented_image),
    "ViTMAEForPreTraining": (MAE, image),
    # Audio.
    "Wav2Vec2ForCTC": (WAV2VEC, transcribed_waveform),
    "HubertForCTC": (WAV2VEC, transcribed_waveform),
    "Wav2Vec2ConformerForCTC": (WAV2VEC | {"conv_depthwise_kernel_size": 3}, transcribed_waveform),
    "WavLMForSequenceClassification": (WAV2VEC | LABELS | {"classifier_proj_size": 8}, with_class(waveform)),
    # Contrastive.
    "CLIPModel": (TOWERS | {"projection_dim": 8}, captioned_image),
    "SiglipModel": (TOWERS, fixed_captioned_image),
}
CONTRASTIVE = ("CLIPModel", "SiglipModel")


class OwnLoss(Brain):
    """Trains a model on the loss that it computes itself."""

    def compute_forward(self, batch: Fields, stage: Stage) -> Any:
        return self.modules.model(**batch, **self.hparams.forward_arguments)

    def compute_objectives(self, predictions: Any, batch: Fields, stage: Stage) -> Tensor:
        return predictions.loss


def train(name: str, settings: dict[str, Any]) -> Brain:
    """Fit the architecture of this name from a fixed seed, with the settings among its hparams."""
    config, make_example = MODELS[name]
    model_class = getattr(transformers, name)
    transformers.set_seed(0)  # NumPy too, which draws the audio models' masks.
    model = model_class(model_class.config_class(**deepcopy(config)))
    train_set = [make_example() for _ in range(TRAIN_BATCHES * BATCH_SIZE)]
    valid_set = [make_example() for _ in range(VALID_BATCHES * BATCH_SIZE)]

    hparams = {"forward_arguments": {"return_loss": True} if name in CONTRASTIVE else {}, **settings}
    brain = OwnLoss({"model": model}, partial(torch.optim.AdamW, lr=1e-3), hparams)
    loader = {"batch_size": BATCH_SIZE, "collate_fn": collate}
    brain.fit(
        range(EPOCHS), train_set, valid_set, train_loader_kwargs={**loader, "shuffle": True}, valid_loader_kwargs=loader
    )
    return brain


ARCHITECTURES: dict[str, Callable[[dict[str, Any]], Brain]] = {name: partial(train, name) for name in MODELS}
