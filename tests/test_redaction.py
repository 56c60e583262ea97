"""The one rule for secrets, and a Brain whose hparams come from no file. All secrets are made up."""

import pytest

from brain_core.redaction import is_secret, redact
from tests.tasks import Regressor, make_batches, train

RANDOM = "0f3a9c" * 7
SECRETS = {
    **dict.fromkeys(["aws_secret_key", "private_key", "db_passwd", "hfToken", "HF_TOKEN", "apikey"], "abc"),
    **dict.fromkeys(["AWS_SECRET_ACCESS_KEY", "clientSecret", "X-Api-Key", "Authorization", "db_pass"], "abc"),
    **dict.fromkeys(["token", "slack_token", "password2", "use_auth_token"], "made-up-value"),
    **dict.fromkeys(["api_key_prod", "hf_token_write", "password_db", "secret_key_base", "redis_pass"], "hunter2!x"),
    **dict.fromkeys(["mysql_pwd", "db_pw", "pwd"], "abc"),
    "gemini_key": "AIzaSy-Ab1cD2eF3_gH4iJ5kL6mN-7oP8qR9s",
    "headers": "Bearer Zq8vX2mK9pL4wR7tY1nB",
    "login": "hf_" + "MadeUp" * 6,
    "slashed": "postgres://me:pw/x1@db/x",
    "numeric_api_key": 123456789012,
    "pin_password": 1234,
    "mistral_key": RANDOM,
    "db": "postgresql://me:p%40ss@db:5432/x",
    "cache": "redis://:abc@db",
    "repo": f"https://{RANDOM}@host/x.git",
    "signed": f"https://host/x?v=1&X-Amz-Signature={RANDOM}",
    "connection": "Server=db;Password=abc;",
}
PLAIN = {
    "pad_token": "<pad>",
    "eos_token": "end_of_text",
    "image_token": "<|image_pad|>",
    "silence_token": "sil",
    "lang_token": "eng_Latn",
    "task_token": "transcribe",
    "pooling_token": "last_token",
    "model_key": "wav2vec2largexlsr53",
    "cache_key": "librispeech100clean",
    "num_secrets": 10000,
    "PWD": "/home/me/wav2vec2finetuning",
    "blank_token": 0,
    "min_key": "loss",
    "sort_key": "duration_in_seconds_v2",
    "max_tokens": 512,
    "tokenizer": "bert-base-uncased",
    "token_type": "unigram_of_words",
    "password_file": "/run/login",
    "first_pass": "greedy",
    "push_token": True,
    "api_key": None,
    "revision": "7be4d1" * 7,
    "remote": "ssh://git@host/x.git",
    "package": "https://host:8080/@scope/x?page=2",
    "tag": "lr=0.1,max_tokens=3",
}


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    monkeypatch.setattr("brain_core.redaction._secrets", set())


def test_secrets_are_told_from_settings_that_look_like_them():
    assert [name for name, value in (SECRETS | PLAIN).items() if is_secret(name, value)] == list(SECRETS)


def test_ordinary_messages_are_left_as_they_are():
    line = "step 1234: ms_per_token=3.25, key=loss, Unexpected token: x, see https://host:80/a@b or mail me@host"
    assert redact(line) == line
    line = "next_token=tensor([5]) loss_secret=0.0123 ms/token=12.5ms/tok pred_token=international"
    assert redact(line) == line


def test_a_logger_gets_only_the_plain_settings_and_no_message_quotes_a_secret(tmp_path, monkeypatch, caplog):
    class Listener(dict):
        def open(self, step, output_folder, hparams):
            self.update(hparams)

        def log_metrics(self, metrics, step):
            pass

        def close(self):
            raise ConnectionError("refused made-up-value")

    class Failing(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            raise OSError("refused made-up-nested and made-up-variable")

    monkeypatch.setenv("SERVICE_API_KEY", "made-up-variable")
    others = {"header": "Bearer made-up-value", "copy": "made-up-variable", "hub": {"api_key": "made-up-nested"}}
    sent = Listener()
    with pytest.raises(OSError, match="refused"):
        train(make_batches(1), cls=Failing, loggers=[sent], output_folder=tmp_path, **SECRETS, **PLAIN, **others)
    assert sent == {**PLAIN, "device": "cpu", "noprogressbar": True}
    assert "refused **withheld** and **withheld**" in (tmp_path / "metrics.jsonl").read_text()
    assert "refused **withheld**" in caplog.text
