"""A batch in Hugging Face's form counts by its target tokens, as its model's loss does."""

import signal
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.data import default_collate

from brain_core import Brain, Checkpointer, PaddedBatch, Salvage
from tests.ranks import run_ranks
from tests.tasks import assert_same, make_brain, warnings_in

SGD = partial(torch.optim.SGD, lr=0.5)
VOCABULARY = 20
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "decoder_start_token_id": 1}


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL))


def tuned(kind, **settings):
    import peft

    return peft.get_peft_model(gpt2(), getattr(peft, kind)(task_type="CAUSAL_LM", **settings))


class Own(nn.Module):
    """Computes its loss by itself, on a model of transformers that has no head."""

    def __init__(self, shift):
        super().__init__()
        self.body = hf.GPT2Model(hf.GPT2Config(**SMALL))
        self.head = nn.Linear(8, VOCABULARY)
        self.shift = shift

    def forward(self, input_ids, labels):
        logits = self.head(self.body(input_ids).last_hidden_state)[:, : labels.shape[1] - self.shift]
        return {"loss": nn.functional.cross_entropy(logits.transpose(1, 2), labels[:, self.shift :])}


def ctc():
    sound = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embedding_groups": 1}
    settings = {"ctc_loss_reduction": "mean", "layerdrop": 0.0, "mask_time_prob": 0.0}
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SMALL, **sound, **settings))


def examples(form="copied"):
    """In batches of two, the first has no -100."""
    generator = torch.Generator().manual_seed(0)
    ids, others = torch.randint(3, VOCABULARY, (2, 6, 12), generator=generator)
    is_padding = torch.arange(12) >= torch.tensor([12, 12, 2, 3, 9, 4])[:, None]
    labels = (others if form == "other" else ids).masked_fill(is_padding, -100)
    fields = {"input_ids": ids, "labels": labels}
    if form == "sound":
        fields = {"input_values": torch.randn(6, 80, generator=generator), "labels": labels}
    elif form == "classes":
        fields["labels"] = torch.tensor([0, 1, 1, -100, 0, 1])
    elif form == "shift_labels":
        fields["shift_labels"] = others.masked_fill(is_padding.roll(1, 0), -100)
    return [{name: field[row] for name, field in fields.items()} for row in range(6)]


MODELS = {
    "gpt2": (gpt2, "copied"),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)), "other"),
    "shift_labels": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)), "shift_labels"),
    "bert as a decoder": (lambda: hf.BertLMHeadModel(hf.BertConfig(**SMALL, is_decoder=True)), "copied"),
    "masked": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)), "copied"),
    "tagger": (lambda: hf.GPT2ForTokenClassification(hf.GPT2Config(**SMALL, num_labels=VOCABULARY)), "other"),
    "classifier": (lambda: hf.BertForSequenceClassification(hf.BertConfig(**SMALL)), "classes"),
    "t5": (lambda: hf.T5ForConditionalGeneration(hf.T5Config(**SMALL, d_ff=8, decoder_start_token_id=1)), "other"),
    "bart's decoder": (lambda: hf.BartForCausalLM(hf.BartConfig(**SMALL, **DECODER)), "copied"),
    "whisper's decoder": (lambda: hf.WhisperForCausalLM(hf.WhisperConfig(**SMALL, **DECODER)), "other"),
    "ctc": (ctc, "sound"),
    "lora": (lambda: tuned("LoraConfig", r=2, fan_in_fan_out=True), "copied"),
    "prompt tuning": (lambda: tuned("PromptTuningConfig", num_virtual_tokens=2), "copied"),
    "prefix tuning": (lambda: tuned("PrefixTuningConfig", num_virtual_tokens=2), "copied"),
    "own causal loss": (lambda: Own(shift=1), "copied"),
    "own tagging loss": (lambda: Own(shift=0), "other"),
}


class Tuner(Brain):
    def compute_forward(self, batch, stage):
        self.modules.eval()  # No dropout.
        return self.modules.model(**batch)

    def compute_objectives(self, outputs, batch, stage):
        return outputs["loss"]


def built(make):
    torch.manual_seed(0)
    return make().eval()


def big_batch(make, data):
    """The loss of all the examples at once, and the weights after one update from them."""
    model = built(make)
    loss = model(**default_collate(data))["loss"]
    loss.backward()
    SGD(model.parameters()).step()
    return loss.item(), [each.detach() for each in model.parameters()]


def in_small_batches(model, data, size=2, accumulation=3, cls=Tuner, **hparams):
    brain = make_brain(model, SGD, cls, grad_accumulation_factor=accumulation, max_grad_norm=None, **hparams)
    arguments = {"batch_size": size}
    loss = brain.evaluate(data, test_loader_kwargs=arguments)
    brain.fit(range(1), data, train_loader_kwargs=arguments)
    assert brain.avg_train_loss == pytest.approx(loss)
    return loss, [each.detach() for each in model.parameters()]


@pytest.mark.parametrize("name", MODELS)
def test_the_score_and_the_gradient_are_those_of_one_big_batch(name, caplog):
    make, form = MODELS[name]
    assert_same(in_small_batches(built(make), examples(form)), big_batch(make, examples(form)), 1e-5)
    assert not any("batch_weight" in line for line in warnings_in(caplog))


def test_a_compiled_model_and_a_tokenizers_batch_count_the_same():
    brain = make_brain(torch.compile(gpt2(), backend="eager"))
    assert brain.batch_weight(hf.BatchEncoding(default_collate(examples()[2:4]))) == 1 + 2


def test_a_padded_batch_counts_the_same():
    ragged = [{"labels": torch.ones(length, dtype=torch.long)} for length in (2, 5)]
    assert make_brain(gpt2()).batch_weight(PaddedBatch(ragged, {"labels": -100})) == 1 + 4


def test_the_model_that_trains_decides_and_so_does_one_that_is_assigned_later():
    batch = default_collate(examples()[2:4])
    brain = Tuner({"teacher": gpt2().requires_grad_(False), "model": MODELS["masked"][0]()})
    assert brain.batch_weight(batch) == 2 + 3
    brain.modules = {"model": gpt2()}
    assert brain.batch_weight(batch) == 1 + 2


def test_a_resume_at_a_batch_without_padding_keeps_the_unit(tmp_path):
    class Stopping(Tuner):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            if self.global_step == 2:
                signal.raise_signal(signal.SIGTERM)

    def fit():
        brain = make_brain(built(gpt2), partial(torch.optim.SGD, lr=0.0), Stopping, Checkpointer(tmp_path))
        brain.fit(range(1), examples()[::-1], train_loader_kwargs={"batch_size": 2})
        return brain.avg_train_loss

    with pytest.raises(SystemExit):
        fit()
    assert fit() == pytest.approx(big_batch(gpt2, examples())[0])


def test_the_parts_of_a_batch_that_runs_out_of_memory_count_by_their_tokens(caplog):
    class Cramped(Tuner):
        def compute_forward(self, batch, stage):
            if len(batch["labels"]) > 2:
                raise torch.OutOfMemoryError
            return super().compute_forward(batch, stage)

    result = in_small_batches(built(gpt2), examples(), 6, 1, Cramped, salvage=Salvage())
    assert_same(result, big_batch(gpt2, examples()), 1e-5)
    assert not any("batch_weight" in line for line in warnings_in(caplog))


def on_ranks(rank):
    return in_small_batches(built(gpt2), examples(), size=1)


def test_ranks_give_the_big_batch():
    assert_same(run_ranks(on_ranks, 2), [big_batch(gpt2, examples())] * 2, 1e-5)


LABELS = torch.tensor([[1, 2, 3], [4, -100, -100]])


@pytest.mark.parametrize(
    ("batch", "weight", "warnings"),
    [
        ({"input_ids": LABELS.abs(), "labels": torch.tensor([0, 1])}, 2, 0),
        ({"input_ids": LABELS.abs(), "labels": torch.rand(2, 3)}, 2, 0),
        ({"sound": torch.rand(2, 9), "labels": LABELS.abs()}, 2, 0),
        ({"sound": torch.rand(2, 9), "labels": LABELS}, 2, 1),
        ({"input_ids": LABELS.abs(), "attention_mask": (LABELS > 0).long(), "labels": LABELS.sign() + 1}, 6, 1),
    ],
)
def test_with_a_loss_of_the_users_own_only_doubtful_labels_get_a_warning(batch, weight, warnings, caplog):
    brain = make_brain()
    assert [brain.batch_weight(batch), brain.batch_weight(batch)] == [weight] * 2
    assert len(warnings_in(caplog)) == warnings


@pytest.mark.parametrize(
    ("labels", "weight"),
    [(lambda ids: ids[:, :1] % 2, 2), (lambda ids: ids.roll(-1, 1), 24), (lambda ids: ids, 22)],
    ids=["a class for each row", "shifted by the collator", "copied"],
)
def test_a_causal_model_drops_a_first_label_only_where_its_own_loss_would(labels, weight):
    ids = default_collate(examples()[:2])["input_ids"]
    assert make_brain(gpt2()).batch_weight({"input_ids": ids, "labels": labels(ids)}) == weight
