"""Twenty training programs that are awkward but sound: each resembles a silent mistake, and makes none.

They were written by a model without sight of the checks, so a warning on any of them counts as a false alarm. Each
takes settings for the Brain's hparams, seeds itself, trains on synthetic data and returns the Brain.
"""

import copy
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from brain_core import Brain, MasterWeights, PaddedBatch, Stage, TotalSteps

Fields = dict[str, Tensor]

ADAM = partial(torch.optim.Adam, lr=3e-3)
IGNORE = -100
VOCAB = 32


def _mlp(inputs: int, outputs: int, hidden: int = 24) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


def _blobs(count: int, features: int = 8, classes: int = 4) -> tuple[Tensor, Tensor]:
    """Return points around one centre for each class, and their classes, in random order."""
    labels = torch.randint(classes, (count,))
    return 1.5 * torch.randn(classes, features)[labels] + torch.randn(count, features), labels


def _walk(length: int) -> Tensor:
    """Return tokens that mostly follow from the one before. Ids below 4 are kept for special tokens."""
    return 4 + (torch.randint(VOCAB, ()) + torch.randint(1, 6, (length,)).cumsum(0)) % (VOCAB - 4)


def _sentences(count: int, shortest: int, longest: int) -> list[Tensor]:
    """Return distinct walks of mixed lengths."""
    found: dict[tuple[int, ...], Tensor] = {}
    while len(found) < count:
        tokens = _walk(int(torch.randint(shortest, longest + 1, ())))
        found[tuple(tokens.tolist())] = tokens
    return list(found.values())


def _fit(brain: Brain, examples: Any, batch_size: int, batches: int = 14, **loader: Any) -> Brain:
    """Train for two epochs on the first `batches` batches' worth of examples, and validate on the others."""
    cut = batch_size * batches
    loader["batch_size"] = batch_size
    brain.fit(
        range(2),
        examples[:cut],
        examples[cut:],
        train_loader_kwargs={**loader, "shuffle": True},
        valid_loader_kwargs=loader,
    )
    return brain


def _fit_batches(brain: Brain, train: Any, valid: Any) -> Brain:
    """Train for two epochs on batches that are made already."""
    brain.fit(
        range(2), train, valid, train_loader_kwargs={"batch_size": None}, valid_loader_kwargs={"batch_size": None}
    )
    return brain


def perceptual_denoiser(settings: dict[str, Any]) -> Brain:
    """Denoises under a fixed feature network kept in hparams; resembles weights left out of the optimizer."""
    torch.manual_seed(1)

    class Denoiser(Brain):
        def compute_forward(self, batch: list[Tensor], stage: Stage) -> Tensor:
            noisy, _ = batch
            return noisy + self.modules.residual(noisy)

        def compute_objectives(self, predictions: Tensor, batch: list[Tensor], stage: Stage) -> Tensor:
            _, clean = batch
            with torch.no_grad():
                wanted = self.hparams.perceptual(clean)
            return F.l1_loss(predictions, clean) + F.mse_loss(self.hparams.perceptual(predictions), wanted)

    clean = F.interpolate(torch.rand(144, 1, 3, 3), size=8, mode="bilinear")
    pairs = list(zip(clean + 0.2 * torch.randn_like(clean), clean, strict=True))
    residual = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 1, 3, padding=1))
    # It is fixed by being in no optimizer, as a loss network often is. Nothing reads its gradients.
    perceptual = nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Conv2d(6, 6, 3)).eval()
    return _fit(Denoiser({"residual": residual}, ADAM, {"perceptual": perceptual, **settings}), pairs, 8)


class Transition(NamedTuple):
    state: Tensor
    action: Tensor
    reward: Tensor
    next_state: Tensor


def double_q_learning(settings: dict[str, Any]) -> Brain:
    """Fits Q-values against a slowly following target network; resembles a detached branch."""
    torch.manual_seed(2)

    class Agent(Brain):
        def init_optimizers(self) -> None:
            self.optimizer = self.opt_class(self.modules.online.parameters())
            self.optimizers_dict = {"online": self.optimizer}

        def compute_forward(self, batch: Transition, stage: Stage) -> Tensor:
            return self.modules.online(batch.state).gather(1, batch.action[:, None]).squeeze(1)

        def compute_objectives(self, predictions: Tensor, batch: Transition, stage: Stage) -> Tensor:
            best = self.modules.online(batch.next_state).argmax(1, keepdim=True)
            future = self.modules.target(batch.next_state).gather(1, best).squeeze(1).detach()
            return F.smooth_l1_loss(predictions, batch.reward + 0.8 * future)

        def on_fit_batch_end(self, batch: Transition, outputs: Tensor, loss: Tensor, should_step: bool) -> None:
            if should_step:
                for slow, fast in zip(self.modules.target.parameters(), self.modules.online.parameters(), strict=True):
                    slow.data.lerp_(fast.data, 0.02)

    states, actions = torch.randn(320, 2), torch.randint(4, (320,))
    following = 0.9 * states + 0.3 * torch.cat([torch.eye(2), -torch.eye(2)])[actions]
    replay = [Transition(*row) for row in zip(states, actions, -following.norm(dim=1), following, strict=True)]
    online = _mlp(2, 4)
    return _fit(Agent({"online": online, "target": copy.deepcopy(online)}, ADAM, {**settings}), replay, 16, 16)


class HuggingFaceBrain(Brain):
    """Trains a model of `transformers` on the loss that it computes itself."""

    def compute_forward(self, batch: Fields, stage: Stage) -> Any:
        return self.modules.model(**batch)

    def compute_objectives(self, predictions: Any, batch: Fields, stage: Stage) -> Tensor:
        return predictions.loss


def lora_with_long_warmup(settings: dict[str, Any]) -> Brain:
    """Warms LoRA up from rate 0, on labels that copy the inputs; resembles dead updates and unshifted labels."""
    torch.manual_seed(3)

    def collate(rows: list[Tensor]) -> Fields:
        tokens = pad_sequence(rows, batch_first=True)
        labels = tokens.masked_fill(tokens == 0, IGNORE)
        labels[:, :3] = IGNORE  # The prompt.
        return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}

    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
        use_cache=False,
    )
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter)
    schedule = partial(
        transformers.get_cosine_schedule_with_warmup,
        num_warmup_steps=TotalSteps(share=0.5),
        num_training_steps=TotalSteps(),
    )
    hparams = {"scheduler_factory": schedule, "grad_accumulation_factor": 2, **settings}
    brain = HuggingFaceBrain({"model": model}, partial(torch.optim.AdamW, lr=2e-3), hparams)
    return _fit(brain, _sentences(64, 7, 12), 4, collate_fn=collate)


def expected_cost_policy(settings: dict[str, Any]) -> Brain:
    """Maximises a logged bandit's reward, picking probabilities with nll_loss; resembles nll_loss on a softmax."""
    torch.manual_seed(4)

    class Policy(Brain):
        def compute_forward(self, batch: Fields, stage: Stage) -> Tensor:
            return self.modules.policy(batch["context"])

        def compute_objectives(self, predictions: Tensor, batch: Fields, stage: Stage) -> Tensor:
            # The inverse propensity estimate needs the probability itself, not its logarithm.
            chosen = -F.nll_loss(predictions, batch["action"], reduction="none")
            return 1 - (batch["reward"] * chosen / batch["propensity"]).mean()

    contexts, best = _blobs(320)
    log = [
        {"context": context, "action": action, "reward": (action == right).float(), "propensity": torch.tensor(0.25)}
        for context, right, action in zip(contexts, best, torch.randint(4, (320,)), strict=True)
    ]
    policy = nn.Sequential(_mlp(8, 4), nn.Softmax(dim=-1))
    return _fit(Policy({"policy": policy}, ADAM, {**settings}), log, 16, 16)


def sentence_autoencoder(settings: dict[str, Any]) -> Brain:
    """Rebuilds a sentence from one short code; resembles unshifted labels and a leak of the future."""
    torch.manual_seed(5)

    class Bottleneck(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = nn.Embedding(VOCAB, 12)
            self.encoder = nn.GRU(12, 8, batch_first=True, bidirectional=True)
            self.positions = nn.Parameter(torch.randn(8, 16))
            self.decoder = _mlp(16, VOCAB)

        def forward(self, tokens: Tensor) -> Tensor:
            _, last = self.encoder(self.embedding(tokens))
            code = last.transpose(0, 1).flatten(1)
            return self.decoder(code[:, None] + self.positions)

    class Autoencoder(Brain):
        def batch_weight(self, batch: Fields) -> int:
            return batch["labels"].numel()

        def compute_forward(self, batch: Fields, stage: Stage) -> Tensor:
            return self.modules.model(batch["input_ids"])

        def compute_objectives(self, predictions: Tensor, batch: Fields, stage: Stage) -> Tensor:
            return F.cross_entropy(predictions.flatten(0, 1), batch["labels"].flatten())

    examples = [{"input_ids": tokens, "labels": tokens} for tokens in _sentences(136, 8, 8)]
    return _fit(Autoencoder({"model": Bottleneck()}, ADAM, {**settings}), examples, 8)


def masked_language_model(settings: dict[str, Any]) -> Brain:
    """Trains BERT with masks drawn in the collator; resembles a missing causal mask and unshifted labels."""
    torch.manual_seed(6)

    def collate(rows: list[Tensor]) -> Fields:
        tokens = pad_sequence(rows, batch_first=True)
        real = tokens != 0
        scores = torch.rand(tokens.shape).masked_fill(~real, 2)
        chosen = (scores < 0.2) | (scores == scores.amin(1, keepdim=True))
        hidden = chosen & (torch.rand(tokens.shape) < 0.8)  # As in BERT, some targets stay in plain sight.
        return {
            "input_ids": tokens.masked_fill(hidden, 1),
            "attention_mask": real.long(),
            "labels": tokens.masked_fill(~chosen, IGNORE),
        }

    config = transformers.BertConfig(
        vocab_size=VOCAB,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=16,
    )
    brain = HuggingFaceBrain({"model": transformers.BertForMaskedLM(config)}, ADAM, {**settings})
    return _fit(brain, _sentences(90, 7, 14), 6, 12, collate_fn=collate)


def two_tower_retrieval(settings: dict[str, Any]) -> Brain:
    """Matches pairs against negatives from the same batch; resembles mixing examples and a softmax over the batch."""
    torch.manual_seed(7)

    class Retriever(Brain):
        def compute_forward(self, batch: list[Tensor], stage: Stage) -> Tensor:
            queries = F.normalize(self.modules.query(batch[0]), dim=-1)
            documents = F.normalize(self.modules.document(batch[1]), dim=-1)
            return queries @ documents.T / 0.2

        def compute_objectives(self, predictions: Tensor, batch: list[Tensor], stage: Stage) -> Tensor:
            return -(predictions.log_softmax(0) + predictions.log_softmax(1)).diagonal().mean() / 2

    def tower(inputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 8))

    topics = torch.randn(288, 5)
    pairs = list(zip(topics @ torch.randn(5, 10), (topics @ torch.randn(5, 12)).tanh(), strict=True))
    return _fit(Retriever({"query": tower(10), "document": tower(12)}, ADAM, {**settings}), pairs, 16)


def monte_carlo_dropout(settings: dict[str, Any]) -> Brain:
    """Validates on the mean of several passes with dropout on; resembles dropout left on in validation."""
    torch.manual_seed(8)

    class Bayesian(Brain):
        def compute_forward(self, batch: Fields, stage: Stage) -> Tensor:
            if stage == Stage.TRAIN:
                return self.modules.model(batch["x"]).log_softmax(-1)
            dropout = self.modules.model[2]
            was_training = dropout.training
            dropout.train()
            samples = torch.stack([self.modules.model(batch["x"]).softmax(-1) for _ in range(6)])
            dropout.train(was_training)
            return samples.mean(0).log()

        def compute_objectives(self, predictions: Tensor, batch: Fields, stage: Stage) -> Tensor:
            return F.nll_loss(predictions, batch["y"])

    examples = [{"x": x, "y": y} for x, y in zip(*_blobs(288), strict=True)]
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 4))
    return _fit(Bayesian({"model": model}, ADAM, {**settings}), examples, 16)


def short_voice_commands(settings: dict[str, Any]) -> Brain:
    """Classifies short commands, which held-out speakers also say; resembles validation that overlaps training."""
    torch.manual_seed(9)
    rng = random.Random(9)
    verbs, things = ["play", "stop", "call", "open"], ["", "it", "music", "home", "mum", "radio", "news", "mail"]
    words = {word: index for index, word in enumerate([*things, *verbs, "please"])}  # The empty word pads.

    def said_by(speaker: int) -> Iterator[dict[str, Any]]:
        for turn in range(8):
            intent = rng.randrange(len(verbs))
            thing = rng.choices(things, [1 / rank for rank in range(1, len(things) + 1)])[0]
            text = f"{verbs[intent]} {thing} {rng.choice(['', '', 'please'])}"
            tokens = torch.tensor([words[word] for word in text.split()])
            yield {"id": f"{speaker}-{turn}", "tokens": tokens, "intent": intent}

    class Intents(Brain):
        def compute_forward(self, batch: PaddedBatch, stage: Stage) -> Tensor:
            return self.modules.head(self.modules.bag(batch.tokens.data))

        def compute_objectives(self, predictions: Tensor, batch: PaddedBatch, stage: Stage) -> Tensor:
            return F.cross_entropy(predictions, batch.intent)

    examples = [example for speaker in range(36) for example in said_by(speaker)]  # The last 8 speakers validate.
    modules = {"bag": nn.EmbeddingBag(len(words), 12, padding_idx=0), "head": nn.Linear(12, len(verbs))}
    return _fit(Intents(modules, ADAM, {**settings}), examples, 16, collate_fn=PaddedBatch)


def overfit_one_batch(settings: dict[str, Any]) -> Brain:
    """Memorises one batch on purpose, as a first test of a model; resembles a stream that repeats itself."""
    torch.manual_seed(10)

    class SmokeTest(Brain):
        def compute_forward(self, batch: tuple[Tensor, Tensor], stage: Stage) -> Tensor:
            return self.modules.model(batch[0])

        def compute_objectives(self, predictions: Tensor, batch: tuple[Tensor, Tensor], stage: Stage) -> Tensor:
            return F.cross_entropy(predictions, batch[1])

    points, labels = _blobs(64)
    first, *others = zip(points.split(16), labels.split(16), strict=True)
    brain = SmokeTest({"model": _mlp(8, 4)}, partial(torch.optim.Adam, lr=0.02), {**settings})
    return _fit_batches(brain, [first] * 20, others)


def ported_lightning_module(settings: dict[str, Any]) -> Brain:
    """Keeps Lightning's names for methods and keys that it uses itself; resembles misspelt hooks and options."""
    torch.manual_seed(11)

    class Ported(Brain):
        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.modules.parameters(), self.hparams.learning_rate)

        def training_step(self, logits: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(logits, labels, label_smoothing=0.1)

        def validation_step(self, logits: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(logits, labels)

        def on_validation_epoch_end(self, loss: float) -> None:
            self.history.append(round(loss, self.hparams.log_precision))

        def init_optimizers(self) -> None:
            self.history: list[float] = []
            self.optimizer = self.configure_optimizers()
            self.optimizers_dict = {"model": self.optimizer}

        def clip_gradients(self, *args: Any, **kwargs: Any) -> Any:
            nn.utils.clip_grad_value_(self.modules.parameters(), self.hparams.gradient_clip_val)
            return super().clip_gradients(*args, **kwargs)

        def compute_forward(self, batch: list[Tensor], stage: Stage) -> Tensor:
            return self.modules.model(batch[0])

        def compute_objectives(self, predictions: Tensor, batch: list[Tensor], stage: Stage) -> Tensor:
            step = self.training_step if stage == Stage.TRAIN else self.validation_step
            return step(predictions, batch[1])

        def on_stage_end(self, stage: Stage, stage_loss: float, epoch: int | None = None) -> None:
            if stage == Stage.VALID:
                self.on_validation_epoch_end(stage_loss)

    hparams = {"learning_rate": 5e-3, "gradient_clip_val": 0.1, "log_precision": 3, "max_epochs": 2}
    hparams["accumulate_grad_batches"] = 2
    hparams["grad_accumulation_factor"] = hparams["accumulate_grad_batches"]
    points, labels = _blobs(256)
    train = DataLoader(TensorDataset(points[:192], labels[:192]), batch_size=8, shuffle=True)
    valid = DataLoader(TensorDataset(points[192:], labels[192:]), batch_size=32)
    brain = Ported({"model": _mlp(8, 4)}, hparams={**hparams, **settings})
    brain.fit(range(brain.hparams.max_epochs), train, valid)
    return brain


def prefix_language_model(settings: dict[str, Any]) -> Brain:
    """Reads a prompt in both directions and continues it, time first; resembles a leak and a wrong batch_first."""
    torch.manual_seed(12)
    prompt, length = 5, 10

    class PrefixLM(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = nn.Embedding(VOCAB, 16)
            self.positions = nn.Parameter(0.1 * torch.randn(length, 1, 16))
            self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1)
            blocked = torch.ones(length, length, dtype=torch.bool).triu(1)
            blocked[:, :prompt] = False
            self.register_buffer("blocked", blocked)

        def forward(self, tokens: Tensor) -> Tensor:
            states = self.layer(self.embedding(tokens.T) + self.positions, src_mask=self.blocked)
            return F.linear(states / 4, self.embedding.weight).transpose(0, 1)

    class Continuer(Brain):
        def batch_weight(self, batch: Tensor) -> int:
            return batch[:, prompt:].numel()

        def compute_forward(self, batch: Tensor, stage: Stage) -> Tensor:
            return self.modules.model(batch[:, :-1])

        def compute_objectives(self, predictions: Tensor, batch: Tensor, stage: Stage) -> Tensor:
            losses = F.cross_entropy(predictions.transpose(1, 2), batch[:, 1:], reduction="none")
            return losses[:, prompt - 1 :].mean()  # The earlier positions have seen their targets.

    texts = _sentences(150, length + 1, length + 1)
    return _fit(Continuer({"model": PrefixLM()}, ADAM, {**settings}), texts, 10, 12)


def pairwise_ranker(settings: dict[str, Any]) -> Brain:
    """Ranks each query's documents by all their pairs; resembles broadcasting [B, 1] against [B]."""
    torch.manual_seed(13)

    @dataclass
    class Query:
        documents: Tensor
        relevance: Tensor

    class Ranker(Brain):
        def batch_weight(self, batch: Query) -> int:
            return int((batch.relevance[:, None] > batch.relevance).sum())

        def compute_forward(self, batch: Query, stage: Stage) -> Tensor:
            return self.modules.scorer(batch.documents)

        def compute_objectives(self, predictions: Tensor, batch: Query, stage: Stage) -> Tensor:
            margins = predictions - predictions.squeeze(1)
            return F.softplus(-margins[batch.relevance[:, None] > batch.relevance]).mean()

    taste = torch.randn(6)
    pages = [torch.randn(int(size), 6) for size in torch.randint(8, 15, (24,))]
    queries = [Query(page, page @ taste + 0.3 * torch.randn(len(page))) for page in pages]
    scorer = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1, bias=False))  # A bias would cancel.
    return _fit_batches(Ranker({"scorer": scorer}, ADAM, {**settings}), queries[:20], queries[20:])


def truncated_backpropagation(settings: dict[str, Any]) -> Brain:
    """Carries an LSTM's state through ordered time-first chunks; resembles mixing, a detach and unshuffled data."""
    torch.manual_seed(14)

    class Recurrent(Brain):
        def on_stage_start(self, stage: Stage, epoch: int | None = None) -> None:
            self.carried: tuple[Tensor, ...] | None = None

        def batch_weight(self, batch: tuple[Tensor, Tensor]) -> int:
            return batch[1].numel()

        def compute_forward(self, batch: tuple[Tensor, Tensor], stage: Stage) -> Tensor:
            states, last = self.modules.lstm(self.modules.embedding(batch[0]), self.carried)
            self.carried = tuple(part.detach() for part in last)
            return self.modules.head(states)

        def compute_objectives(self, predictions: Tensor, batch: tuple[Tensor, Tensor], stage: Stage) -> Tensor:
            return F.cross_entropy(predictions.view(-1, VOCAB), batch[1].reshape(-1))

    def chunks(count: int) -> list[tuple[Tensor, Tensor]]:
        columns = _walk(6 * (8 * count + 1)).view(6, -1).T.contiguous()
        return list(zip(columns[:-1].split(8), columns[1:].split(8), strict=True))

    modules = {"embedding": nn.Embedding(VOCAB, 12), "lstm": nn.LSTM(12, 16), "head": nn.Linear(16, VOCAB)}
    return _fit_batches(Recurrent(modules, ADAM, {**settings}), chunks(16), chunks(4))


def gradient_surgery(settings: dict[str, Any]) -> Brain:
    """Projects two tasks' gradients apart and assigns their sum; resembles a step of one's own with no zero_grad."""
    torch.manual_seed(15)

    class Surgeon(Brain):
        def compute_forward(self, batch: Fields, stage: Stage) -> Tensor:
            return self.modules.model(batch["x"])

        def task_losses(self, predictions: Tensor, batch: Fields) -> tuple[Tensor, Tensor]:
            return F.cross_entropy(predictions[:, :4], batch["kind"]), F.mse_loss(predictions[:, 4], batch["size"])

        def compute_objectives(self, predictions: Tensor, batch: Fields, stage: Stage) -> Tensor:
            return torch.stack(self.task_losses(predictions, batch)).sum()

        def fit_batch(self, batch: Fields) -> Tensor:
            weights = list(self.modules.parameters())
            losses = self.task_losses(self.compute_forward(batch, Stage.TRAIN), batch)
            first, second = (
                nn.utils.parameters_to_vector(torch.autograd.grad(loss, weights, retain_graph=True)) for loss in losses
            )
            conflict = first.dot(second).clamp(max=0)
            merged = sum(part * (1 - conflict / part.dot(part).clamp(min=1e-12)) for part in (first, second))
            for weight, gradient in zip(weights, merged.split([w.numel() for w in weights]), strict=True):
                weight.grad = gradient.view_as(weight)  # Assigned, so there is nothing to clear.
            self.optimizer.step()
            return (losses[0] + losses[1]).detach()

    examples = [{"x": x, "kind": kind, "size": x.abs().mean()} for x, kind in zip(*_blobs(288), strict=True)]
    return _fit(Surgeon({"model": _mlp(8, 5)}, ADAM, {**settings}), examples, 16)


def ctc_recogniser(settings: dict[str, Any]) -> Brain:
    """Sums CTC over padded utterances and divides by their tokens; resembles a summed loss and a leak of the future."""
    torch.manual_seed(16)

    class Recogniser(Brain):
        def batch_weight(self, batch: PaddedBatch) -> Tensor:
            return batch.phones.abs_lengths.sum()

        def compute_forward(self, batch: PaddedBatch, stage: Stage) -> Tensor:
            frames = batch.frames
            packed = pack_padded_sequence(frames.data, frames.abs_lengths.cpu(), batch_first=True, enforce_sorted=False)
            states, _ = pad_packed_sequence(self.modules.encoder(packed)[0])  # Time comes first, as CTC wants it.
            return self.modules.head(states).log_softmax(-1)

        def compute_objectives(self, predictions: Tensor, batch: PaddedBatch, stage: Stage) -> Tensor:
            counts = batch.phones.abs_lengths
            total = F.ctc_loss(predictions, batch.phones.data, batch.frames.abs_lengths, counts, reduction="sum")
            return total / counts.sum()

    sounds = torch.randn(7, 6)
    examples = []
    for index in range(75):
        phones = torch.randint(1, 7, (int(torch.randint(2, 5, ())),))
        frames = sounds[phones].repeat_interleave(2, dim=0)
        examples.append({"id": f"utt{index}", "frames": frames + 0.3 * torch.randn_like(frames), "phones": phones})
    modules = {"encoder": nn.GRU(6, 8, bidirectional=True), "head": nn.Linear(16, 7)}
    return _fit(Recogniser(modules, ADAM, {**settings}), examples, 5, 12, collate_fn=PaddedBatch)


def quantised_autoencoder(settings: dict[str, Any]) -> Brain:
    """Passes gradients straight through a codebook that moves by averages; resembles a weight cut off by a detach."""
    torch.manual_seed(17)

    class Quantiser(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.codebook = nn.Embedding(12, 4)  # Learnt by moving averages, so it needs no gradient.
            nn.init.normal_(self.codebook.weight, std=0.3)

        def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
            with torch.no_grad():
                nearest = torch.cdist(latents, self.codebook.weight).argmin(1)
                codes = self.codebook(nearest)
                if self.training:
                    members = F.one_hot(nearest, 12).T.to(latents.dtype)
                    counts = members.sum(1, keepdim=True)
                    self.codebook.weight.lerp_(members @ latents / counts.clamp(min=1), 0.1 * counts.clamp(max=1))
            return latents + (codes - latents).detach(), F.mse_loss(latents, codes)

    class Codec(Brain):
        def compute_forward(self, batch: Tensor, stage: Stage) -> tuple[Tensor, Tensor]:
            codes, commitment = self.modules.quantiser(self.modules.encoder(batch))
            return self.modules.decoder(codes), commitment

        def compute_objectives(self, predictions: tuple[Tensor, Tensor], batch: Tensor, stage: Stage) -> Tensor:
            rebuilt, commitment = predictions
            return F.mse_loss(rebuilt, batch) + 0.25 * commitment

    modules = {"encoder": _mlp(8, 4), "quantiser": Quantiser(), "decoder": _mlp(4, 8)}
    return _fit(Codec(modules, ADAM, {**settings}), list(_blobs(288)[0]), 16)


def annealed_variational_autoencoder(settings: dict[str, Any]) -> Brain:
    """Fades a KL term in, and validates on fixed noise; resembles a summed loss, a dead term and a seed in the loop."""
    torch.manual_seed(18)

    class Variational(Brain):
        def compute_forward(self, batch: Fields, stage: Stage) -> tuple[Tensor, Tensor]:
            mean, log_variance = self.modules.encoder(batch["pixels"]).chunk(2, dim=1)
            if stage == Stage.TRAIN:
                noise = torch.randn_like(mean)
            else:  # Each example gets the same noise in every validation, and training's generator is left as it was.
                with torch.random.fork_rng(devices=[]):
                    draws = [torch.randn(3, generator=torch.manual_seed(seed)) for seed in batch["seed"].tolist()]
                noise = torch.stack(draws).to(mean)
            divergence = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum()
            return self.modules.decoder(mean + noise * (log_variance / 2).exp()), divergence

        def compute_objectives(self, predictions: tuple[Tensor, Tensor], batch: Fields, stage: Stage) -> Tensor:
            probabilities, divergence = predictions
            beta = min(max(self.optimizer_step - 8, 0) / 12, 1) if stage == Stage.TRAIN else 1
            error = F.binary_cross_entropy(probabilities, batch["pixels"], reduction="sum")
            return (error + beta * divergence) / len(probabilities)

    pictures = (torch.randn(216, 3) @ torch.randn(3, 16)).sigmoid()
    examples = [{"pixels": pixels, "seed": index} for index, pixels in enumerate(pictures)]
    modules = {"encoder": _mlp(16, 6), "decoder": nn.Sequential(_mlp(3, 16), nn.Sigmoid())}
    return _fit(Variational(modules, ADAM, {**settings}), examples, 12, 15)


def half_precision_distillation(settings: dict[str, Any]) -> Brain:
    """Distils into bf16 weights through fp32 copies; resembles updates that round away and a softmax applied twice."""
    torch.manual_seed(19)

    class Student(Brain):
        def compute_forward(self, batch: Tensor, stage: Stage) -> Tensor:
            return self.modules.student(batch.bfloat16()).float().log_softmax(-1)

        def compute_objectives(self, predictions: Tensor, batch: Tensor, stage: Stage) -> Tensor:
            # Log-probabilities are logits too, and must be normalised again once they are divided by a temperature.
            heat = self.hparams.temperature
            return heat**2 * F.cross_entropy(predictions / heat, (self.modules.teacher(batch) / heat).softmax(-1))

    student = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)).bfloat16()
    modules = {"student": student, "teacher": _mlp(8, 4, 48).requires_grad_(False).eval()}
    brain = Student(modules, MasterWeights(partial(torch.optim.Adam, lr=1e-4)), {"temperature": 2.0, **settings})
    return _fit(brain, list(_blobs(320)[0]), 16, 16)


def forecaster_on_growing_series(settings: dict[str, Any]) -> Brain:
    """Normalises each window itself and validates on later, far larger values; resembles data on another scale."""
    torch.manual_seed(20)
    past, future = 12, 3

    class Forecaster(Brain):
        def compute_forward(self, batch: Fields, stage: Stage) -> tuple[Tensor, Tensor]:
            spread, level = torch.std_mean(batch["past"], dim=1, keepdim=True)
            return level + spread * self.modules.model((batch["past"] - level) / spread), spread

        def compute_objectives(self, predictions: tuple[Tensor, Tensor], batch: Fields, stage: Stage) -> Tensor:
            forecast, spread = predictions
            return ((forecast - batch["future"]).abs() / spread).mean()

    days = torch.arange(320.0)
    sales = (days / 60).exp() * (1 + 0.3 * (2 * math.pi * days / 7).sin() + 0.03 * torch.randn(320))
    # The series is cut before it is windowed, so no day is on both sides.
    train, valid = (part.unfold(0, past + future, 1) for part in (sales[:238], sales[238:]))
    examples = [{"past": window[:past], "future": window[past:]} for window in [*train, *valid]]
    brain = Forecaster({"model": _mlp(past, future)}, ADAM, {**settings})
    return _fit(brain, examples, 16, len(train) // 16)


SOUND = [
    perceptual_denoiser,
    double_q_learning,
    lora_with_long_warmup,
    expected_cost_policy,
    sentence_autoencoder,
    masked_language_model,
    two_tower_retrieval,
    monte_carlo_dropout,
    short_voice_commands,
    overfit_one_batch,
    ported_lightning_module,
    prefix_language_model,
    pairwise_ranker,
    truncated_backpropagation,
    gradient_surgery,
    ctc_recogniser,
    quantised_autoencoder,
    annealed_variational_autoencoder,
    half_precision_distillation,
    forecaster_on_growing_series,
]
