"""Twenty small training programs, each with one silent mistake, written by a model without sight of the checks.

Each takes settings to merge into its hparams, trains on synthetic data, and returns its Brain. With `fixed=True` it is
the same program with the mistake mended.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, random_split

from brain_core import Brain, EpochCounter, PaddedBatch, Stage, TotalSteps

Pair = tuple[Tensor, Tensor]
Fields = dict[str, Tensor]


def blobs(count: int, features: int = 12, classes: int = 4, noise: float = 1.2) -> Pair:
    """Noisy points around one centre for each class, and their classes."""
    centres = torch.randn(classes, features)
    labels = torch.randint(classes, (count,))
    return centres[labels] + noise * torch.randn(count, features), labels


def split(*tensors: Tensor) -> tuple[TensorDataset, TensorDataset]:
    """The first four fifths for training, and the rest for validation."""
    cut = len(tensors[0]) * 4 // 5
    return TensorDataset(*(t[:cut] for t in tensors)), TensorDataset(*(t[cut:] for t in tensors))


def walks(count: int, length: int, vocabulary: int) -> Tensor:
    """Rows of tokens, each of which is one or two more than the one before it."""
    return (torch.randint(vocabulary, (count, 1)) + torch.randint(1, 3, (count, length)).cumsum(1)) % vocabulary


def mlp(inputs: int = 12, outputs: int = 4, width: int = 32) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def fit(brain: Brain, train: Any, valid: Any, epochs: int = 3, batch_size: int = 16, **loader: Any) -> Brain:
    loader["batch_size"] = batch_size
    shuffled = {**loader, "shuffle": True}
    brain.fit(range(1, epochs + 1), train, valid, train_loader_kwargs=shuffled, valid_loader_kwargs=loader)
    return brain


class Classifier(Brain):
    def compute_forward(self, batch: Pair, stage: Stage) -> Tensor:
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions: Tensor, batch: Pair, stage: Stage) -> Tensor:
        return F.cross_entropy(predictions, batch[1])


# The optimizer and schedules


def decay_for_epochs_applied_to_batches(settings: dict[str, Any], fixed: bool) -> Brain:
    """A decay meant for each epoch is stepped after each batch, so the rate is gone within the first epoch."""
    torch.manual_seed(2)

    class Decaying(Classifier):
        def init_optimizers(self) -> None:
            super().init_optimizers()
            self.decay = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, gamma=0.7)

        def on_fit_batch_end(self, batch: Pair, outputs: Tensor, loss: Tensor, should_step: bool) -> None:
            if should_step and not fixed:
                self.decay.step()

        def on_stage_end(self, stage: Stage, stage_loss: float, epoch: int | None = None) -> None:
            if stage == Stage.TRAIN and fixed:
                self.decay.step()

    brain = Decaying({"model": mlp()}, partial(torch.optim.Adam, lr=5e-3), {**settings})
    return fit(brain, *split(*blobs(480)))


def accumulation_cleared_at_each_batch(settings: dict[str, Any], fixed: bool) -> Brain:
    """Hand-written accumulation clears the gradients before every batch, so only each window's last one counts."""
    torch.manual_seed(3)
    window = 2

    class Accumulating(Classifier):
        batches_seen = 0

        def fit_batch(self, batch: Pair) -> Tensor:
            if not fixed or self.batches_seen % window == 0:
                self.optimizer.zero_grad()
            loss = self.compute_objectives(self.compute_forward(batch, Stage.TRAIN), batch, Stage.TRAIN)
            (loss / window).backward()
            self.batches_seen += 1
            if self.batches_seen % window == 0:
                self.optimizer.step()
            return loss.detach()

    brain = Accumulating({"model": mlp()}, partial(torch.optim.SGD, lr=0.1), {**settings})
    return fit(brain, *split(*blobs(280)), batch_size=8)


# Precision


def scaled_gradients_clipped(settings: dict[str, Any], fixed: bool) -> Brain:
    """An fp16 step clips the gradients before it unscales them, which shrinks each update by the loss scale."""
    torch.manual_seed(4)

    class Mixed(Classifier):
        def fit_batch(self, batch: Pair) -> Tensor:
            with self.training_ctx:
                loss = self.compute_objectives(self.compute_forward(batch, Stage.TRAIN), batch, Stage.TRAIN)
            self.scaler.scale(loss).backward()
            if fixed:
                self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.modules.parameters(), 2.0)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            return loss.detach()

    hparams = {"precision": "fp16", "scaler_factory": partial(torch.amp.GradScaler, init_scale=4096.0), **settings}
    brain = Mixed({"model": mlp()}, partial(torch.optim.SGD, lr=0.05, momentum=0.9), hparams)
    return fit(brain, *split(*blobs(400)))


def fine_tuning_weights_kept_in_bf16(settings: dict[str, Any], fixed: bool) -> Brain:
    """The weights themselves are cast to bf16, where most of AdamW's small updates round to nothing."""
    torch.manual_seed(5)

    class FineTuner(Brain):
        def compute_forward(self, batch: Fields, stage: Stage) -> Tensor:
            return self.modules.model(batch["features"])

        def compute_objectives(self, predictions: Tensor, batch: Fields, stage: Stage) -> Tensor:
            return F.cross_entropy(predictions.float(), batch["label"])

    examples = [{"features": x, "label": y} for x, y in zip(*blobs(480), strict=True)]
    model = mlp(width=64)
    if not fixed:
        model = model.to(torch.bfloat16)
    hparams = {"precision": "bf16", "eval_precision": "bf16", **settings}
    brain = FineTuner({"model": model}, partial(torch.optim.AdamW, lr=1e-4), hparams)
    return fit(brain, examples[:384], examples[384:])


# The loss


def residuals_broadcast_to_a_square(settings: dict[str, Any], fixed: bool) -> Brain:
    """A column of predictions minus a row of targets compares all pairs, so the model learns the mean."""
    torch.manual_seed(6)

    class Prices(Brain):
        def compute_forward(self, batch: Fields, stage: Stage) -> Tensor:
            estimate = self.modules.net(batch["house"])
            return estimate.squeeze(-1) if fixed else estimate

        def compute_objectives(self, predictions: Tensor, batch: Fields, stage: Stage) -> Tensor:
            return ((predictions - batch["price"]) ** 2).mean()

    houses = torch.randn(400, 6)
    prices = houses @ torch.linspace(-0.6, 0.7, 6) + 0.2 * torch.randn(400)
    rows = [{"house": house, "price": price} for house, price in zip(houses, prices, strict=True)]
    brain = Prices({"net": mlp(6, 1)}, partial(torch.optim.Adam, lr=5e-3), {**settings})
    return fit(brain, rows[:320], rows[320:])


def log_softmax_over_time(settings: dict[str, Any], fixed: bool) -> Brain:
    """A tagger normalises its scores over the positions and not over the tags."""
    torch.manual_seed(7)

    class Tagger(Brain):
        def compute_forward(self, batch: Pair, stage: Stage) -> Tensor:
            words, _ = batch
            scores = self.modules.output(torch.tanh(self.modules.embedding(words)))
            return F.log_softmax(scores, dim=-1 if fixed else 1)

        def compute_objectives(self, predictions: Tensor, batch: Pair, stage: Stage) -> Tensor:
            _, tags = batch
            return F.nll_loss(predictions.flatten(0, 1), tags.flatten())

    words = torch.randint(40, (320, 9))
    tags = torch.where(torch.rand(words.shape) < 0.9, words % 5, torch.randint(5, words.shape))
    modules = {"embedding": nn.Embedding(40, 16), "output": nn.Linear(16, 5)}
    return fit(Tagger(modules, partial(torch.optim.Adam, lr=0.02), {**settings}), *split(words, tags))


def divergence_term_added_as_a_number(settings: dict[str, Any], fixed: bool) -> Brain:
    """A VAE adds its KL term through `.item()`, so the term is reported and never trained."""
    torch.manual_seed(8)

    class Variational(Brain):
        def compute_forward(self, batch: Tensor, stage: Stage) -> tuple[Tensor, Tensor, Tensor]:
            mean, log_variance = self.modules.encoder(batch).chunk(2, dim=1)
            code = mean
            if stage == Stage.TRAIN:
                code = mean + torch.randn_like(mean) * (0.5 * log_variance).exp()
            return self.modules.decoder(code), mean, log_variance

        def compute_objectives(self, predictions: tuple[Tensor, ...], batch: Tensor, stage: Stage) -> Tensor:
            rebuilt, mean, log_variance = predictions
            error = (rebuilt - batch).square().sum(1).mean()
            divergence = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean()
            return error + (divergence if fixed else divergence.item())

    points = list(0.6 * torch.randn(400, 3) @ torch.randn(3, 10) + 0.1 * torch.randn(400, 10))
    modules = {"encoder": mlp(10, 6), "decoder": mlp(3, 10)}
    brain = Variational(modules, partial(torch.optim.Adam, lr=0.01), {"max_grad_norm": 50.0, **settings})
    return fit(brain, points[:320], points[320:])


# The model's wiring


def attention_across_the_batch(settings: dict[str, Any], fixed: bool) -> Brain:
    """An encoder layer lacks `batch_first=True`, so it attends across examples and not across positions."""
    torch.manual_seed(9)

    class Topic(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = nn.Embedding(25, 16)
            self.encoder = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=fixed)
            self.head = nn.Linear(16, 3)

        def forward(self, tokens: Tensor) -> Tensor:
            return self.head(self.encoder(self.embedding(tokens))[:, 0])

    topics = torch.randint(3, (320,))
    tokens = 1 + (6 * topics[:, None] + torch.randint(12, (320, 10))) % 24
    tokens[:, 0] = 0  # The token whose state is classified.
    brain = Classifier({"model": Topic()}, partial(torch.optim.AdamW, lr=5e-3), {**settings})
    return fit(brain, *split(tokens, topics))


def layers_in_a_plain_list(settings: dict[str, Any], fixed: bool) -> Brain:
    """The hidden layers sit in a Python list, so they are neither trained nor saved."""
    torch.manual_seed(10)

    class Deep(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = nn.Linear(12, 24)
            hidden = [nn.Linear(24, 24) for _ in range(2)]
            self.hidden = nn.ModuleList(hidden) if fixed else hidden
            self.head = nn.Linear(24, 4)

        def forward(self, x: Tensor) -> Tensor:
            x = F.gelu(self.stem(x))
            for layer in self.hidden:
                x = F.gelu(layer(x))
            return self.head(x)

    brain = Classifier({"model": Deep()}, partial(torch.optim.Adam, lr=4e-3), {"device": "cpu", **settings})
    return fit(brain, *split(*blobs(400)))


# Language models


def labels_shifted_twice(settings: dict[str, Any], fixed: bool) -> Brain:
    """The collator shifts labels that the Hugging Face model shifts again, so it learns the token after next."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(11)

    class Causal(Brain):
        def compute_forward(self, batch: Fields, stage: Stage) -> Any:
            return self.modules.lm(**batch)

        def compute_objectives(self, predictions: Any, batch: Fields, stage: Stage) -> Tensor:
            return predictions.loss

    def collate(rows: list[Tensor]) -> Fields:
        block = torch.stack(rows)
        inputs = block[:, :-1].contiguous()
        labels = inputs if fixed else block[:, 1:]
        return {"input_ids": inputs, "attention_mask": torch.ones_like(inputs), "labels": labels.clone()}

    config = GPT2Config(
        vocab_size=24, n_positions=12, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    rows = list(walks(152, 13, 24))
    brain = Causal({"lm": GPT2LMHeadModel(config)}, partial(torch.optim.AdamW, lr=0.01), {**settings})
    return fit(brain, rows[:128], rows[128:], epochs=2, batch_size=8, collate_fn=collate)


def causal_mask_of_floats(settings: dict[str, Any], fixed: bool) -> Brain:
    """A causal mask of float ones and zeros is added to the scores, so each position still sees the future."""
    torch.manual_seed(12)
    vocabulary, length, width = 16, 8, 32

    class TinyGPT(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.Embedding(vocabulary, width)
            self.positions = nn.Parameter(torch.randn(length, width))
            self.qkv = nn.Linear(width, 3 * width, bias=False)
            self.norm = nn.LayerNorm(width)
            self.head = nn.Linear(width, vocabulary)
            mask = torch.ones(length, length).tril()
            self.register_buffer("mask", mask.bool() if fixed else mask)

        def forward(self, ids: Tensor) -> Tensor:
            x = self.tokens(ids) + self.positions
            q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(q, k, v, attn_mask=self.mask)
            return self.head(self.norm(x + attended.transpose(1, 2).flatten(2)))

    class NextToken(Classifier):
        def compute_objectives(self, predictions: Tensor, batch: Pair, stage: Stage) -> Tensor:
            return F.cross_entropy(predictions.reshape(-1, vocabulary), batch[1].reshape(-1))

    text = walks(480, length + 1, vocabulary).unique(dim=0)
    text = text[torch.randperm(len(text))]
    schedule = partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=TotalSteps(), eta_min=5e-3)
    hparams = {"scheduler_factory": schedule, **settings}
    brain = NextToken({"model": TinyGPT()}, partial(torch.optim.AdamW, lr=0.02), hparams)
    return fit(brain, *split(text[:, :-1], text[:, 1:]))


# Sequences and padding


def last_state_read_from_the_padding(settings: dict[str, Any], fixed: bool) -> Brain:
    """A GRU is read at the batch's last step, which for most utterances lies deep in the padding."""
    torch.manual_seed(13)

    class Keywords(Brain):
        def compute_forward(self, batch: PaddedBatch, stage: Stage) -> Tensor:
            states, _ = self.modules.rnn(batch.frames.data)
            last = batch.frames.abs_lengths - 1 if fixed else -1
            return self.modules.output(states[torch.arange(len(states)), last])

        def compute_objectives(self, predictions: Tensor, batch: PaddedBatch, stage: Stage) -> Tensor:
            return F.cross_entropy(predictions, batch.word)

    sounds = torch.randn(4, 6)
    utterances = [
        {"id": f"utt{i}", "frames": sounds[word] + 1.5 * torch.randn(int(torch.randint(3, 19, ())), 6), "word": word}
        for i, word in enumerate(torch.randint(4, (272,)).tolist())
    ]
    modules = {"rnn": nn.GRU(6, 16, batch_first=True), "output": nn.Linear(16, 4)}
    brain = Keywords(modules, partial(torch.optim.Adam, lr=0.01), {**settings})
    return fit(brain, utterances[:224], utterances[224:], epochs=2, collate_fn=PaddedBatch)


def ctc_blank_is_also_a_letter(settings: dict[str, Any], fixed: bool) -> Brain:
    """The letters are numbered from 0 and the blank is last, but the CTC loss keeps its default blank of 0."""
    torch.manual_seed(14)
    letters = 6
    sounds = 1.5 * torch.randn(letters + 1, 8)

    def utterance(index: int) -> dict[str, Any]:
        text = torch.randint(letters, (int(torch.randint(3, 7, ())),))
        path = torch.stack([text, text, torch.full_like(text, letters)], dim=1).flatten()
        return {"id": str(index), "features": sounds[path] + 0.5 * torch.randn(len(path), 8), "text": text}

    class Recogniser(Brain):
        def compute_forward(self, batch: PaddedBatch, stage: Stage) -> Tensor:
            return self.modules.acoustic(batch.features.data).log_softmax(-1)

        def compute_objectives(self, predictions: Tensor, batch: PaddedBatch, stage: Stage) -> Tensor:
            lengths = batch.features.abs_lengths, batch.text.abs_lengths
            return self.hparams.ctc(predictions.transpose(0, 1), batch.text.data, *lengths)

    corpus = [utterance(index) for index in range(160)]
    hparams = {"ctc": nn.CTCLoss(blank=letters) if fixed else nn.CTCLoss(), **settings}
    brain = Recogniser({"acoustic": mlp(8, letters + 1)}, partial(torch.optim.Adam, lr=0.01), hparams)
    return fit(brain, corpus[:128], corpus[128:], batch_size=8, collate_fn=PaddedBatch)


# Train and eval modes


def functional_dropout_in_validation(settings: dict[str, Any], fixed: bool) -> Brain:
    """`F.dropout` is not told the module's mode, so it stays on in validation."""
    torch.manual_seed(15)

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.fc1 = nn.Linear(12, 32)
            self.fc2 = nn.Linear(32, 4)

        def forward(self, x: Tensor) -> Tensor:
            x = F.relu(self.fc1(x))
            x = F.dropout(x, 0.5, training=self.training) if fixed else F.dropout(x, 0.5)
            return self.fc2(x)

    train, valid = random_split(TensorDataset(*blobs(400)), [320, 80])
    brain = Classifier({"model": Net()}, partial(torch.optim.RMSprop, lr=3e-3), {**settings})
    brain.fit(EpochCounter(3), DataLoader(train, 16, shuffle=True), DataLoader(valid, 40))
    return brain


def preview_leaves_the_model_in_eval(settings: dict[str, Any], fixed: bool) -> Brain:
    """A preview every few steps calls `eval()` and never `train()`, so batch norm and dropout stop for the epoch."""
    torch.manual_seed(16)
    points, labels = blobs(400)

    class Previewing(Classifier):
        def on_fit_batch_end(self, batch: Pair, outputs: Tensor, loss: Tensor, should_step: bool) -> None:
            if self.optimizer_step % 10 == 1:
                self.modules.model.eval()
                with torch.no_grad():
                    self.log("confidence", self.modules.model(batch[0]).softmax(1).amax(1).mean())
                if fixed:
                    self.modules.model.train()

    model = nn.Sequential(
        nn.Linear(12, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 4)
    )
    brain = Previewing({"model": model}, partial(torch.optim.Adam, lr=0.01), {**settings})
    return fit(brain, *split(points, labels))


# Randomness


def same_noise_at_every_step(settings: dict[str, Any], fixed: bool) -> Brain:
    """A diffusion step seeds a new generator each time, so all training batches get the same noise and times."""
    torch.manual_seed(17)

    class Diffusion(Brain):
        def on_stage_start(self, stage: Stage, epoch: int | None = None) -> None:
            self.generator = torch.Generator().manual_seed(1 + epoch if stage == Stage.TRAIN else 0)

        def compute_forward(self, batch: Tensor, stage: Stage) -> Pair:
            generator = self.generator
            if stage == Stage.TRAIN and not fixed:
                generator = torch.Generator().manual_seed(self.hparams.seed)
            angle = torch.rand(len(batch), 1, generator=generator).to(batch) * math.pi / 2
            noise = torch.randn(batch.shape, generator=generator).to(batch)
            noisy = angle.cos() * batch + angle.sin() * noise
            return self.modules.denoiser(torch.cat([noisy, angle], dim=1)), noise

        def compute_objectives(self, predictions: Pair, batch: Tensor, stage: Stage) -> Tensor:
            return F.mse_loss(*predictions)

    points = list(0.5 * blobs(480, noise=0.3)[0])
    brain = Diffusion({"denoiser": mlp(13, 12, 64)}, partial(torch.optim.Adam, lr=0.01), {"seed": 42, **settings})
    return fit(brain, points[:384], points[384:])


# Data loading and splits


def oversampled_before_the_split(settings: dict[str, Any], fixed: bool) -> Brain:
    """The rare class is oversampled before the split, so validation holds copies of training rows."""
    torch.manual_seed(18)
    rng = np.random.default_rng(18)
    fraud = (rng.random(260) < 0.2).astype(np.float32)
    table = (rng.normal(size=(260, 16)) + 0.3 * fraud[:, None]).astype(np.float32)

    class Transactions(Dataset):
        def __len__(self) -> int:
            return len(table)

        def __getitem__(self, index: int) -> tuple[np.ndarray, np.float32]:
            return table[index], fraud[index]

    class Detector(Classifier):
        def compute_objectives(self, predictions: Tensor, batch: Pair, stage: Stage) -> Tensor:
            return F.binary_cross_entropy_with_logits(predictions[:, 0], batch[1])

    def balance(rows: np.ndarray) -> np.ndarray:
        return rng.permutation(np.repeat(rows, np.where(fraud[rows] == 1, 4, 1)))

    def divide(rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, [len(rows) * 4 // 5])

    rows = np.arange(len(table))
    parts = [balance(part) for part in divide(rows)] if fixed else divide(balance(rows))
    train, valid = (Subset(Transactions(), part.tolist()) for part in parts)
    return fit(Detector({"model": mlp(16, 1)}, partial(torch.optim.Adam, lr=0.01), {**settings}), train, valid)


def validation_images_not_normalised(settings: dict[str, Any], fixed: bool) -> Brain:
    """Only the training transform normalises the images, so validation sees another scale."""
    torch.manual_seed(19)
    points, labels = blobs(320, features=36, noise=1.5)
    images = (0.45 + 0.1 * points).clamp(0, 1).view(-1, 1, 6, 6)
    mean, deviation = images[:256].mean(), images[:256].std()

    class Images(Dataset):
        def __init__(self, rows: range, train: bool) -> None:
            self.rows, self.train = rows, train

        def __len__(self) -> int:
            return len(self.rows)

        def __getitem__(self, index: int) -> tuple[Tensor, int]:
            image = images[self.rows[index]]
            if self.train:
                image = image + 0.02 * torch.randn_like(image)
            if self.train or fixed:
                image = (image - mean) / deviation
            return image, int(labels[self.rows[index]])

    model = nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(96, 4))
    brain = Classifier({"model": model}, partial(torch.optim.Adam, lr=5e-3), {**settings})
    return fit(brain, Images(range(256), train=True), Images(range(256, 320), train=False))


# Configuration and hook names


def hook_named_as_in_lightning(settings: dict[str, Any], fixed: bool) -> Brain:
    """The counts are reset in a hook with Lightning's name, which nothing calls, so accuracy mixes all epochs."""
    torch.manual_seed(20)

    class Scoring(Classifier):
        correct = total = 0

        def compute_objectives(self, predictions: Tensor, batch: Pair, stage: Stage) -> Tensor:
            if stage == Stage.VALID:
                self.correct += int((predictions.argmax(1) == batch[1]).sum())
                self.total += len(predictions)
            return super().compute_objectives(predictions, batch, stage)

        if fixed:

            def on_stage_start(self, stage: Stage, epoch: int | None = None) -> None:
                self.correct = self.total = 0

        else:

            def on_validation_epoch_start(self) -> None:
                self.correct = self.total = 0

        def on_stage_end(self, stage: Stage, stage_loss: float, epoch: int | None = None) -> None:
            if stage == Stage.VALID:
                self.accuracy = self.correct / self.total
                self.log("accuracy", self.accuracy)

    brain = Scoring({"model": mlp()}, partial(torch.optim.Adam, lr=2e-3), {**settings})
    return fit(brain, *split(*blobs(400)))


def option_named_as_in_the_trainer(settings: dict[str, Any], fixed: bool) -> Brain:
    """Accumulation is asked for by the Trainer's name, which nothing reads, so each tiny batch makes an update."""
    torch.manual_seed(21)
    option = "grad_accumulation_factor" if fixed else "gradient_accumulation_steps"
    hparams = {option: 4, "max_grad_norm": 10.0, **settings}
    brain = Classifier({"model": mlp()}, partial(torch.optim.SGD, lr=0.04, momentum=0.9), hparams)
    return fit(brain, *split(*blobs(140)), batch_size=4)


MISTAKES = [
    decay_for_epochs_applied_to_batches,
    accumulation_cleared_at_each_batch,
    scaled_gradients_clipped,
    fine_tuning_weights_kept_in_bf16,
    residuals_broadcast_to_a_square,
    log_softmax_over_time,
    divergence_term_added_as_a_number,
    attention_across_the_batch,
    layers_in_a_plain_list,
    labels_shifted_twice,
    causal_mask_of_floats,
    last_state_read_from_the_padding,
    ctc_blank_is_also_a_letter,
    functional_dropout_in_validation,
    preview_leaves_the_model_in_eval,
    same_noise_at_every_step,
    oversampled_before_the_split,
    validation_images_not_normalised,
    hook_named_as_in_lightning,
    option_named_as_in_the_trainer,
]
