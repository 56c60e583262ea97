"""Language models that can see the tokens that they are to predict."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.checks.catalogue import tasks
from benchmarks.checks.catalogue.registry import mistake
from benchmarks.checks.catalogue.tasks import WIDTH, HuggingFace, LanguageModel, fit, token_loss
from brain_core import Brain

DECODER = {
    "d_model": WIDTH,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": WIDTH,
    "decoder_start_token_id": 1,
    "use_cache": False,
    **tasks.SPECIAL_TOKENS,
}


def pad_and_shift(rows: list[Tensor]) -> dict[str, Tensor]:
    """Collate so that each label is the token after its input."""
    batch = tasks.pad_texts(rows)
    return {name: field[:, 1:].contiguous() if name == "labels" else field[:, :-1] for name, field in batch.items()}


@mistake("label_shift")
def labels_not_shifted(settings: dict[str, Any], fixed: bool) -> Brain:
    """The targets are the inputs, so the model learns to copy."""
    examples = [(text[:-1], text[1:]) if fixed else (text, text) for text in tasks.texts()]
    return fit(LanguageModel(), examples, settings, criterion=token_loss)


@mistake("label_shift")
def labels_shifted_twice(settings: dict[str, Any], fixed: bool) -> Brain:
    """The data set shifts the targets, and a hand-written loss shifts them again."""

    def criterion(logits: Tensor, targets: Tensor) -> Tensor:
        if not fixed:
            logits = logits[:, :-1]
            targets = targets[:, 1:]
        return -logits.log_softmax(-1).gather(-1, targets[..., None]).mean()

    return fit(LanguageModel(), tasks.next_tokens(), settings, criterion=criterion)


@mistake("label_shift")
def hf_labels_shifted_twice(settings: dict[str, Any], fixed: bool) -> Brain:
    """The collator shifts the labels, which GPT-2 shifts again."""
    collate = tasks.pad_texts if fixed else pad_and_shift
    return fit(tasks.gpt2(), tasks.texts(ragged=True), settings, HuggingFace, collate=collate)


@mistake("label_shift")
def bart_decoder_not_shifted(settings: dict[str, Any], fixed: bool) -> Brain:
    """Bart's decoder gets labels that copy the inputs, and does not shift them."""
    from transformers import BartConfig, BartForCausalLM

    model = BartForCausalLM(BartConfig(**DECODER))
    return fit(model, tasks.texts(), settings, HuggingFace, collate=pad_and_shift if fixed else tasks.pad_texts)


@mistake("label_shift")
def whisper_decoder_not_shifted(settings: dict[str, Any], fixed: bool) -> Brain:
    """Whisper's decoder gets labels that copy the inputs, and does not shift them."""
    from transformers import WhisperConfig, WhisperForCausalLM

    model = WhisperForCausalLM(WhisperConfig(**DECODER))
    return fit(model, tasks.texts(), settings, HuggingFace, collate=pad_and_shift if fixed else tasks.pad_texts)


@mistake("future_leak")
def transformer_without_causal_mask(settings: dict[str, Any], fixed: bool) -> Brain:
    """A ``TransformerEncoderLayer`` predicts the next token without a causal mask."""

    class Transformer(LanguageModel):
        def context(self, x: Tensor) -> Tensor:
            mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
            return self.layer(x, src_mask=mask if fixed else None)

    model = Transformer(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.0, batch_first=True))
    return fit(model, tasks.next_tokens(), settings, criterion=token_loss)


@mistake("future_leak")
def attention_function_not_causal(settings: dict[str, Any], fixed: bool) -> Brain:
    """``scaled_dot_product_attention`` is called without ``is_causal``."""

    class Attention(LanguageModel):
        def context(self, x: Tensor) -> Tensor:
            return x + F.scaled_dot_product_attention(*self.layer(x).chunk(3, dim=-1), is_causal=fixed)

    return fit(Attention(nn.Linear(WIDTH, 3 * WIDTH)), tasks.next_tokens(), settings, criterion=token_loss)


@mistake("future_leak")
def bidirectional_language_model(settings: dict[str, Any], fixed: bool) -> Brain:
    """A bidirectional RNN predicts the next token."""

    class Recurrent(LanguageModel):
        def context(self, x: Tensor) -> Tensor:
            return self.layer(x)[0]

    model = Recurrent(nn.RNN(WIDTH, WIDTH, batch_first=True, bidirectional=not fixed), WIDTH if fixed else 2 * WIDTH)
    return fit(model, tasks.next_tokens(), settings, criterion=token_loss)


@mistake("future_leak")
def bert_without_is_decoder(settings: dict[str, Any], fixed: bool) -> Brain:
    """BERT is trained as a causal model without ``is_decoder``."""
    from transformers import BertConfig, BertLMHeadModel

    model = BertLMHeadModel(BertConfig(is_decoder=fixed, use_cache=False, **tasks.ONE_LAYER, **tasks.SPECIAL_TOKENS))
    return fit(model, tasks.texts(), settings, HuggingFace, collate=tasks.pad_texts)
