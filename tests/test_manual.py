"""The code in the newcomer's pages runs as it is printed, and does what they say."""

import contextlib
import copy
import dataclasses
import inspect
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, softplus
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate

import brain_core
from benchmarks.checks.runs import collecting
from brain_core import Checkpointer
from brain_core.options import OPTION_FIELDS
from brain_core.parts import OBJECT_KEYS
from brain_core.shipping.inspection import describe_run
from brain_core.telemetry.report.runs import read_runs
from brain_core.telemetry.report.summary import summarize

ROOT = Path(__file__).parents[1]


def read(page):
    return (ROOT / "docs" / f"{page}.md").read_text()


def blocks(page, language, heading=None):
    """The page's blocks of code, or those of one section."""
    text = read(page) if heading is None else read(page).split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def warming_average(average, weight, count):
    return average.lerp(weight, 1 - min(0.9, (1 + int(count)) / (10 + int(count))))


def run(*sources):
    """Run the blocks as one program, and return its variables."""
    variables = {"__name__": "page"}
    for source in sources:
        exec(source, variables)
    return variables


def recipe(*headings):
    return run(*(source for heading in headings for source in blocks("cookbook", "python", heading)))


def update(optimizer, loss, clip=5.0):
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
    optimizer.step()


def rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)  # The references use the CPU.
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_findings():
    with collecting() as collected:
        yield
    assert collected.findings == {}


# The tutorial


def write_tutorial(more_hparams=""):
    Path("train.py").write_text(*blocks("tutorial", "python"))
    Path("hparams.yaml").write_text(blocks("tutorial", "yaml")[0] + more_hparams)


def shell(commands):
    """What the commands print in a shell whose python is this one."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", "-ec", commands],
        env={**os.environ, "PATH": path, "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=120)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0 and "Possible mistake" not in output, output
    return output


def final_loss(output):
    [loss] = re.findall(r"Test loss: (\S+)", output)
    return float(loss)


def tutorial_parts():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
    make = run(*blocks("tutorial", "python"))["make_examples"]
    return (
        model,
        torch.optim.Adam(model.parameters(), 0.003),
        make("train", 2048),
        make("valid", 256),
        make("test", 256),
    )


def shuffled(examples):
    return DataLoader(examples, 32, shuffle=True)


def score(model, examples):
    """The loss and the accuracy."""
    batches = list(DataLoader(examples, 32))  # As in the Brain, a loader draws one random number.
    scores, labels = model(torch.cat([it["point"] for it in batches])), torch.cat([it["label"] for it in batches])
    return cross_entropy(scores, labels).item(), (scores.argmax(1) == labels).float().mean().item()


def plain_tutorial(*, without=None):
    """The test loss of a plain loop that leaves one example out of its batches."""
    model, optimizer, train_set, valid_set, test_set = tutorial_parts()
    for _ in range(15):
        for batch in shuffled(train_set):
            rows = [row for row, name in enumerate(batch["id"]) if name != without]
            update(optimizer, cross_entropy(model(batch["point"][rows]), batch["label"][rows]))
        score(model, valid_set)
    return score(model, test_set)[0]


def assert_shown(output, heading):
    """The output has the lines that the tutorial shows, but for their numbers."""
    for line in "".join(blocks("tutorial", "text", heading)).splitlines():
        pieces = [re.sub(r"\d+(\\\.\d+)?", r"[\\d.]+", re.escape(piece)) for piece in line.split("...")]
        assert re.search(".*".join(pieces), output), line


def test_the_tutorials_first_run_is_a_plain_loop_and_goes_on_at_another_rate():
    write_tutorial()
    assert "epoch 2 valid" in shell(*blocks("tutorial", "bash", "2. Write the settings"))
    output = shell(*blocks("tutorial", "bash", "3. Train"))
    assert final_loss(output) == pytest.approx(plain_tutorial(), rel=1e-4)
    assert_shown(output, "3. Train")

    longer = shell(*blocks("resuming", "bash", "Changing the command"))
    assert all(line in longer for line in blocks("resuming", "text", "Changing the command")[0].splitlines())
    last = rows("results/first")[-1]
    assert (last["step"], last["train/lr"]) == (20 * 64, 0.001)


def test_the_tutorials_run_survives_a_nan_and_a_kill():
    write_tutorial()
    damaged = shell(*blocks("tutorial", "bash", "4. Survive a NaN"))
    assert len(re.findall(r"Left out of step \d+: train_100 ", damaged)) == 1 and "Skipped" not in damaged
    assert json.loads(Path("results/damaged/bad_examples.jsonl").read_text())["id"] == "train_100"
    assert final_loss(damaged) == pytest.approx(plain_tutorial(without="train_100"), rel=1e-4)
    assert_shown(damaged, "4. Survive a NaN")

    killed = shell(*blocks("tutorial", "bash", "5. Survive a kill"))
    assert 2 * 64 <= int(re.search(r"Resuming after step (\d+)", killed)[1]) < 15 * 64
    assert final_loss(killed) == final_loss(damaged)
    assert_shown(killed, "5. Survive a kill")


# Callbacks


def test_the_four_callbacks_together_are_a_plain_loop_that_does_their_work():
    write_tutorial(*blocks("callbacks", "yaml"))
    output = shell("python train.py hparams.yaml")

    model, optimizer, train_set, valid_set, test_set = tutorial_parts()
    layers, accuracies, steps = [AveragedModel(layer, avg_fn=warming_average) for layer in model], [], 0
    averaged = nn.Sequential(*layers)
    while not accuracies or accuracies.index(max(accuracies)) >= len(accuracies) - 2:
        for batch in shuffled(train_set):
            model[0].requires_grad_(steps >= 50)
            update(optimizer, cross_entropy(model(batch["point"]), batch["label"]))
            for index in range(0 if steps >= 50 else 1, len(model)):  # A layer's average starts when it thaws.
                layers[index].update_parameters(model[index])
            steps += 1
        accuracies.append(score(averaged, valid_set)[1])

    assert len(accuracies) < 15
    assert [row["valid/accuracy"] for row in rows("results/first") if "valid/loss" in row] == pytest.approx(accuracies)
    assert final_loss(output) == pytest.approx(score(averaged, test_set)[0], rel=1e-4)
    best = Checkpointer("results/first/checkpoints").find_checkpoint(max_key="accuracy")
    assert best.meta["step"] == 64 * (accuracies.index(max(accuracies)) + 1)


class Line(brain_core.Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch)

    def compute_objectives(self, predictions, batch, stage):
        return mse_loss(predictions, batch.sum(1, keepdim=True))


def fit_line(model, callback, batches, epochs, checkpointer=None):
    brain = Line({"model": model}, partial(torch.optim.SGD, lr=0.05), {"callbacks": [callback]}, None, checkpointer)
    brain.fit(range(epochs), DataLoader(batches, None), DataLoader([2 * batches[-1]], None))
    return brain


def test_the_clamping_callback_acts_after_each_applied_update():
    clamp = run(*blocks("callbacks", "python"))["ClampWeights"](0.2)
    model, batches = nn.Linear(4, 1), list(torch.randn(6, 8, 4))
    plain = copy.deepcopy(model)
    fit_line(model, clamp, [torch.full((8, 4), torch.nan), *batches], 1)

    optimizer = torch.optim.SGD(plain.parameters(), 0.05)
    for batch in batches:
        update(optimizer, mse_loss(plain(batch), batch.sum(1, keepdim=True)))
        plain.load_state_dict({name: weight.clamp(-0.2, 0.2) for name, weight in plain.state_dict().items()})
    assert_close(model.state_dict(), plain.state_dict())


def test_the_stopping_callback_counts_on_after_a_resume_and_its_stop_lasts():
    good_enough, batches = run(*blocks("callbacks", "python"))["GoodEnough"], list(torch.randn(4, 8, 4))
    steps = [
        fit_line(nn.Linear(4, 1), good_enough(loss=100, times=3), batches, epochs, Checkpointer("save")).global_step
        for epochs in (2, 10, 20)
    ]
    assert steps == [2 * 4, 3 * 4, 3 * 4]


def test_the_page_lists_the_real_events_and_arguments():
    def names(function):
        return [name for name in inspect.signature(function).parameters if name != "self"]

    events = {name: names(event) for name, event in vars(brain_core.Callback).items() if not name.startswith("_")}
    listed = re.findall(r"^\| `(on_\w+)\((.*?)\)`", read("callbacks"), re.MULTILINE)
    assert {name: arguments.split(", ") for name, arguments in listed} == events
    for name in ("EarlyStopping", "KeepBest", "EMA", "Freeze"):
        section = read("callbacks").split(f"\n## {name}\n")[1].split("\n## ")[0]
        cells = re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE)
        assert re.findall(r"\w+", " ".join(cells)) == names(getattr(brain_core, name))


# The Brain, and its guards


def test_the_brains_example_learns_reports_and_predicts(capsys):
    page = run(
        blocks("brain", "python")[0], *blocks("brain", "python", "Hooks"), *blocks("brain", "python", "Predicting")
    )
    assert_close(page["predictions"], page["brain"].modules.model(default_collate(page["test_set"][16:])["x"]))
    assert page["test_loss"] < 0.6

    page["Reporting"](page["brain"].modules, torch.optim.Adam).fit([7], page["test_set"], page["valid_set"])
    assert "Epoch 7 has a validation loss of" in capsys.readouterr().out


def test_the_hooks_come_in_the_order_that_is_shown():
    [shown] = blocks("brain", "text", "Hooks")
    names = [name for name in re.findall(r"\w+", shown.split("evaluate:")[0]) if "_" in name or name == "backward"]
    called = []

    def noting(name):
        return lambda *args, **kwargs: called.append(name) or getattr(Line, name)(*args, **kwargs)

    noted = type("Noted", (Line,), {name: noting(name) for name in names})
    noted({"model": nn.Linear(4, 1)}, torch.optim.Adam).fit(range(1), torch.randn(1, 4), DataLoader(torch.randn(1, 4)))
    assert called == [*names[:-1], "compute_forward", "compute_objectives", names[-1]]


def test_the_page_lists_every_run_option_and_says_which_are_fixed():
    lines = [line for line in read("brain").split("## Run options")[1].splitlines() if line.startswith("| `")]
    fixed = {name: "Fixed." in line for line in lines for name in re.findall(r"`(\w+)`", line.split("|")[1])}
    assert fixed.keys() == OPTION_FIELDS.keys() | OBJECT_KEYS.keys()

    attributes = {name: vars(brain_core.Brain)[name] for name in OPTION_FIELDS}
    read_only = {name for name, attribute in attributes.items() if not hasattr(attribute, "__set__")}
    assert {name for name in fixed if fixed[name]} == read_only | brain_core.options._FIXED


@pytest.mark.parametrize("size", [1, 3])
def test_a_skip_costs_its_whole_window_and_nothing_else(size):
    def weights_after(batches):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        brain = Line({"model": model}, torch.optim.Adam, {"grad_accumulation_factor": size, "salvage": False})
        brain.fit(range(2), DataLoader(batches, None))
        return nn.utils.parameters_to_vector([*model.parameters(), model[1].running_var])

    batches = [torch.randn(count, 4) for count in (5, 7, 3, 9, 6, 4, 8, 5, 7)]
    batches[size][0] = torch.nan  # The first of the second window.
    skipping = weights_after(batches)
    assert torch.equal(skipping, weights_after(batches[:size] + batches[2 * size :]))
    assert torch.equal(skipping, weights_after(batches[:size] + batches[size + 1 :])) == (size == 1)


# The cookbook


def test_the_causal_models_accumulated_batches_give_one_big_batchs_gradient():
    pytest.importorskip("transformers")
    page = recipe("A Hugging Face model")
    model, texts = page["load_model"](), page["texts"]
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    plain = copy.deepcopy(model).eval()
    options = {"grad_accumulation_factor": 4, "max_grad_norm": None}
    brain = page["CausalLM"]({"model": model}, partial(torch.optim.SGD, lr=1.0), options)
    brain.fit(range(1), texts, train_loader_kwargs=page["loader"])

    plain(**page["collate"](texts)).loss.backward()
    for before, after in zip(plain.parameters(), model.parameters(), strict=True):
        assert_close(before - after, before.grad, atol=1e-5, rtol=1e-4)


def test_the_causal_model_trains_as_in_a_plain_loop_with_its_schedule():
    transformers = pytest.importorskip("transformers")
    page = recipe("A Hugging Face model")
    model = page["load_model"]().train()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 1, 10)
    for _ in range(5):
        batches = iter(DataLoader(page["texts"], **page["loader"]))
        for pair in zip(batches, batches, strict=True):
            tokens = sum(batch["attention_mask"].sum() - len(batch["labels"]) for batch in pair)
            update(optimizer, sum(model(**batch, num_items_in_batch=tokens).loss for batch in pair), clip=1.0)
            schedule.step()
    batch = page["collate"](page["texts"])
    assert_close(page["model"].eval()(**batch).loss, model.eval()(**batch).loss, atol=0, rtol=1e-4)


def test_lora_saves_only_its_adapters_and_exports_what_it_has_learnt():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    page = recipe("A Hugging Face model", "LoRA")
    saved = torch.load(page["checkpointer"].find_checkpoint().paramfiles["model"])
    assert len(saved) == 4 and all("lora_" in name for name in saved)

    batch = page["collate"](page["texts"])
    adapted = peft.PeftModel.from_pretrained(page["load_model"](), "adapter").eval()
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    assert_close(merged(**batch).logits, adapted(**batch).logits, atol=1e-4, rtol=1e-4)
    assert merged(**batch).loss < page["load_model"]().eval()(**batch).loss - 0.01


def test_the_metrics_are_those_of_the_whole_validation_set():
    pytest.importorskip("torchmetrics")
    [task] = blocks("cookbook", "python", "A shared task")
    assert '"batch_size": 80' in task  # Unequal batches tell the whole set's score from a mean of batches.
    page = run(task.replace('"batch_size": 80', '"batch_size": 32'), *blocks("cookbook", "python", "Metrics"))
    points, labels = default_collate(page["valid_set"])
    guesses = page["model"](points).argmax(1)
    f1 = [2 * ((guesses == k) & (labels == k)).sum() / ((guesses == k).sum() + (labels == k).sum()) for k in range(4)]
    last = rows("results/metrics")[-1]
    assert last["valid/accuracy"] == pytest.approx((guesses == labels).float().mean().item())
    assert last["valid/f1"] == pytest.approx(sum(f1).item() / 4)


def test_the_step_of_ones_own_leaves_out_its_nan_example():
    page = run(blocks("own_step", "python")[0])
    assert page["brain"].optimizer_step == 4 and page["brain"].modules.model.weight.isfinite().all()


@pytest.mark.parametrize("damage", ["", "samples[32:64] = torch.nan\n"], ids=["healthy", "with a NaN batch"])
def test_the_gan_is_a_plain_loop_whose_critic_passes_over_a_nan(damage):
    [source] = blocks("own_step", "python", "Build it from the Brain's parts")
    page = run(source.replace("brain = GAN", f"{damage}brain = GAN"))
    torch.manual_seed(0)
    torch.randn(512, 2)  # The page draws its data before its networks.
    nets = nn.ModuleDict({"generator": page["network"](4, 2), "critic": page["network"](2, 1)})
    for_generator, for_critic = (torch.optim.Adam(net.parameters(), 2e-3) for net in nets.values())
    for _ in range(5):
        for real in DataLoader(page["samples"], 32):
            fake = nets.generator(torch.randn(32, 4))
            if real.isfinite().all():
                update(for_critic, softplus(-nets.critic(real)).mean() + softplus(nets.critic(fake.detach())).mean())
            update(for_generator, softplus(-nets.critic(fake)).mean())
    assert_close(page["brain"].modules.state_dict(), nets.state_dict())
    assert page["brain"].skipped_steps == (5 if damage else 0)


def test_the_export_is_the_average_at_the_best_validation():
    page = recipe("Export")
    torch.manual_seed(0)
    for _ in torch.randn(96, 16):  # The page draws its data before its model.
        torch.randn(1)
    model, candidates = nn.Linear(16, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    averaged = AveragedModel(model, avg_fn=warming_average)

    def loss_of(model, examples):
        inputs, targets = default_collate(examples)
        return mse_loss(model(inputs), targets)

    for _ in range(10):
        for examples in DataLoader(page["train_set"], 8, collate_fn=list):
            update(optimizer, loss_of(model, examples))
            averaged.update_parameters(model)
        candidates.append(copy.deepcopy(averaged.module))
    best = min(candidates, key=lambda each: loss_of(each, page["valid_set"]))
    assert best is not candidates[-1]
    assert_close(page["model"].state_dict(), best.state_dict())
    assert page["test_loss"] == pytest.approx(loss_of(best, page["test_set"]).item(), rel=1e-5)


def plain_classifier(model, train_set, valid_set, epochs=3, lr=0.03, loss=None):
    """Train as the shared task does, and return each validation's loss and accuracy."""
    optimizer = torch.optim.Adam(model.parameters(), lr)
    results = []
    for _ in range(epochs):
        for points, labels in DataLoader(train_set, 32, shuffle=True):
            update(
                optimizer,
                (loss or (lambda scores, _, labels: cross_entropy(scores, labels)))(model(points), points, labels),
            )
        [(points, labels)] = DataLoader(valid_set, 80)
        results.append(
            (cross_entropy(model(points), labels).item(), (model(points).argmax(1) == labels).float().mean().item())
        )
    return results


def test_the_sweep_finds_a_plain_loops_losses_and_records_a_pruned_trial_as_stopped(caplog):
    optuna = pytest.importorskip("optuna")
    page = recipe("A shared task", "A sweep with Optuna")
    study = page["study"]
    torch.manual_seed(0)
    plain = plain_classifier(page["make_model"](), page["train_set"], page["valid_set"], lr=study.best_params["lr"])
    points, labels = default_collate(page["valid_set"])
    assert study.best_value == pytest.approx(min(plain)[0], rel=1e-5)
    assert cross_entropy(page["best_model"](points), labels).item() == pytest.approx(study.best_value)

    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    for trial in pruned:
        [event] = [each for row in rows(f"results/sweep/{trial.number}") for each in row.get("events", ())]
        assert event["kind"] == "pruned" and event["message"].startswith("Stopped")
        assert ": stopped at step" in describe_run(Path(f"results/sweep/{trial.number}"))
        assert summarize(*read_runs([Path(f"results/sweep/{trial.number}")])).status == "pruned"
    assert pruned and "resume" not in caplog.text


def test_cross_validation_gives_a_plain_loops_scores_and_the_same_again_without_training():
    page = recipe("A shared task", "Cross-validation")
    examples = page["examples"]
    for fold, accuracy in enumerate(page["scores"]):
        torch.manual_seed(fold)
        rest = [each for index, each in enumerate(examples) if index % 3 != fold]
        assert accuracy == pytest.approx(plain_classifier(page["make_model"](), rest, examples[fold::3])[-1][1])
    saved = sorted(Path("results").glob("*/CKPT*"))
    assert recipe("A shared task", "Cross-validation")["scores"] == page["scores"]
    assert len(saved) > 2 and sorted(Path("results").glob("*/CKPT*")) == saved


def test_the_new_head_starts_from_the_source_and_the_student_is_a_plain_loops():
    [transfer] = blocks("cookbook", "python", "Transfer to a new head")
    held = run(*blocks("cookbook", "python", "A shared task"), transfer.replace("range(4)", "range(2)"))
    assert_close(held["model"][0].state_dict(), held["source"].modules.model[0].state_dict(), rtol=0, atol=0)

    page = recipe("A shared task", "Transfer to a new head", "Distillation")
    teacher = page["source"].modules.model
    assert not torch.equal(page["model"][0].weight, teacher[0].weight)

    def distilled(scores, points, labels):
        targets = (teacher(points).detach() / 2).softmax(1)
        return cross_entropy(scores, labels) / 2 + 2 * cross_entropy(scores / 2, targets)

    torch.manual_seed(1)
    student = page["make_model"](width=8)
    plain_classifier(student, page["train_set"], page["valid_set"], loss=distilled)
    assert_close(page["brain"].modules.model.state_dict(), student.state_dict(), atol=1e-4, rtol=1e-4)


def test_the_policy_gradient_is_a_plain_loops_and_learns(caplog):
    page = recipe("A shared task", "A policy gradient")
    torch.manual_seed(0)
    states = torch.randn(720, 4)
    model = page["make_model"]()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(3):
        for batch in DataLoader(states[:640], 32, shuffle=True):
            policy = torch.distributions.Categorical(logits=model(batch))
            actions = policy.sample()
            rewards = (actions == batch.argmax(1)).float()
            update(optimizer, (policy.log_prob(actions) * (rewards.mean() - rewards)).mean())
        list(DataLoader(states[640:], 80))
    assert_close(page["brain"].modules.model.state_dict(), model.state_dict())
    assert page["reward"] > 0.8 and not [each for each in caplog.records if each.levelname == "WARNING"]


def test_a_preempted_machines_run_comes_back_on_an_empty_disk():
    first = recipe("A shared task", "Pre-emptible machines")
    recorded = rows("results/spot")
    shutil.rmtree("results")
    again = recipe("A shared task", "Pre-emptible machines")
    assert again["history"] == first["history"] and len(first["history"].validations) == 3
    assert [row["time"] for row in rows("results/spot")][:2] == [row["time"] for row in recorded][:2]


def test_the_word_error_rate_is_that_of_all_the_completions():
    jiwer = pytest.importorskip("jiwer")
    page = recipe("A Hugging Face model", "Validation with `generate` and WER")
    model = page["modules"]["model"].eval()
    texts = page["lines"][:4]
    ids = page["collate"](texts)["input_ids"][:, :4]
    for _ in range(8):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(2)], 1)
    assert page["history"].validations[-1]["wer"] == pytest.approx(jiwer.wer(texts, page["decode"](ids)))


def test_the_validation_pages_example_picks_the_best_on_the_noisy_set():
    page = run(*blocks("validation", "python"))
    points, labels = default_collate(page["sets"]["noisy"])
    accuracies = [each["noisy/accuracy"] for each in page["history"].validations]
    assert accuracies[-1] == pytest.approx(
        (page["brain"].modules.model(points).argmax(1) == labels).float().mean().item()
    )
    assert page["best"]["epoch"] == accuracies.index(max(accuracies))


# The table of names


def test_the_example_for_those_who_come_from_elsewhere_finds_its_line():
    page = run(*blocks("coming_from", "python"))
    assert_close(page["brain"].modules.model.weight, torch.ones(1, 4), atol=0.01, rtol=0)
    assert page["test_loss"] < 1e-3


def unknown_names(column, owners, others=()):
    """The names in a column of the tables that are no attribute, field or argument of these classes."""
    known = set(others)
    for owner in owners:
        known |= {owner.__name__, *dir(owner), *re.findall(r"self\.(\w+)", inspect.getsource(owner))}
        known |= {field.name for field in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else set()
        for _, method in inspect.getmembers(owner, inspect.isfunction):
            known |= set(inspect.signature(method).parameters)
    cells = [line.split("|")[column] for line in read("coming_from").splitlines() if line.startswith("|")]
    names = re.findall(r"`(.+?)`", " ".join(cells))
    assert len(names) > 40
    return [name for name in names if name not in known]


def test_the_table_gives_our_real_names():
    owners = [brain_core.Brain, brain_core.Callback, brain_core.KeepBest, Checkpointer]
    assert unknown_names(3, owners, [*brain_core.__all__, *OBJECT_KEYS]) == []


def test_the_table_gives_the_trainers_real_names():
    theirs = pytest.importorskip("transformers")
    owners = ["Trainer", "TrainingArguments", "TrainerCallback", "TrainerControl", "EarlyStoppingCallback"]
    assert unknown_names(2, [getattr(theirs, name) for name in owners]) == []


def test_the_table_gives_lightnings_real_names():
    theirs = pytest.importorskip("lightning.pytorch")
    others = [*dir(theirs), *dir(theirs.callbacks), *dir(theirs.strategies), *dir(theirs.tuner)]
    assert unknown_names(1, [theirs.Trainer, theirs.LightningModule, theirs.callbacks.ModelCheckpoint], others) == []
