import collections
import http.server
import io
import tarfile
import threading

import pytest
import torch
from speech import download, fsdd
from speech.audio import DataError, read_audio

from tests.recipes.tones import write_digits


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("source") / "recordings")


@pytest.fixture
def server(monkeypatch, recordings):
    """Serves ``body`` on loopback, as the data set whose digest is that of ``recordings``."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests += 1
            self.send_response(served.status)
            if served.declared is not None:
                self.send_header("Content-Length", str(served.declared))
            self.end_headers()
            self.wfile.write(served.body)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(fsdd, "DIGEST", download.digest_of(recordings.iterdir()))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.url = f"http://127.0.0.1:{served.server_port}/archive.tar.gz"
        served.body, served.status, served.declared, served.requests = archive(recordings), 200, None, 0
        thread = threading.Thread(target=served.serve_forever, args=[0.01])
        thread.start()
        yield served
        served.shutdown()
        thread.join()


def archive(recordings, *extras):
    """An archive laid out as GitHub's are."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as tar:
        tar.add(recordings, "dataset-0123/recordings")
        for member in extras:
            tar.addfile(member, io.BytesIO(b"x" * member.size))
    return buffer.getvalue()


def member(name, size=1, **fields):
    info = tarfile.TarInfo(name)
    for field, value in {"size": size, **fields}.items():
        setattr(info, field, value)
    return info


def test_the_data_is_downloaded_once_with_a_progress_bar(server, recordings, tmp_path, capsys, caplog):
    server.declared = len(server.body)
    for _ in range(2):
        assert [len(split) for split in fsdd.isolated_digits(str(tmp_path / "new"), server.url, 8000)] == [60, 20, 20]
    assert server.requests == 1
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["recordings"]
    assert all((tmp_path / "new/recordings" / f.name).read_bytes() == f.read_bytes() for f in recordings.iterdir())
    assert "100%" in capsys.readouterr().err and "published" not in caplog.text


@pytest.mark.parametrize("fault", ["cut off", "cut off, no length", "altered", "a page", "404", "too large"])
def test_a_failed_download_leaves_nothing_and_the_next_succeeds(server, recordings, tmp_path, monkeypatch, fault):
    good = server.body
    server.body, server.declared, server.status, message = {
        "cut off": (good[:5000], len(good), 200, "cut off after 5000"),
        "cut off, no length": (good[: len(good) // 2], None, 200, "ended before"),
        "altered": (archive(recordings, member("x/recordings/0_a_0.wav")), None, 200, "expected recordings"),
        "a page": (b"<html>Sign in</html>", None, 200, "could not be opened"),
        "404": (b"", None, 404, "404"),
        "too large": (archive(recordings, member("x/big", 2**21)), None, 200, "far more"),
    }[fault]
    monkeypatch.setattr(download, "_MOST_BYTES", 2**20)
    with pytest.raises(DataError, match=f"{message}.*Nothing was kept"):
        fsdd.isolated_digits(str(tmp_path), server.url, 8000)
    assert not list(tmp_path.iterdir())
    server.body, server.declared, server.status = good, None, 200
    assert len(fsdd.isolated_digits(str(tmp_path), server.url, 8000).test) == 20


def test_no_path_or_link_in_the_archive_is_followed(server, recordings, tmp_path):
    outside = tmp_path / "outside.wav"
    server.body = archive(
        recordings,
        member(str(outside)),
        member("x/recordings/../../../../outside.wav"),
        member("x/recordings/0_a_0.wav", 0, type=tarfile.SYMTYPE, linkname=str(outside)),
    )
    fsdd.isolated_digits(str(tmp_path / "data"), server.url, 8000)
    written = [path for path in tmp_path.rglob("*") if not path.is_dir()]
    assert sorted(written) == sorted(tmp_path / "data/recordings" / path.name for path in recordings.iterdir())
    assert not any(path.is_symlink() for path in written)


def test_a_folder_with_other_files_is_left_alone(server, tmp_path):
    (tmp_path / "recordings").mkdir()
    (tmp_path / "recordings/mine.wav").touch()
    with pytest.raises(DataError, match="Choose another --data_folder"):
        fsdd.isolated_digits(str(tmp_path), server.url, 8000)
    assert server.requests == 0


def test_other_recordings_are_used_with_a_warning_and_split_by_take(server, tmp_path, caplog):
    splits = fsdd.isolated_digits(str(write_digits(tmp_path / "mine", takes=(4, 5, 9, 10))), server.url, 8000)
    assert [{each.id.split("_")[2] for each in split} for split in splits] == [{"10"}, {"5", "9"}, {"4"}]
    assert "not the 3000 of the published" in caplog.text


def test_strings_join_one_speakers_recordings_from_one_split(server, recordings):
    splits = fsdd.connected_digits(str(recordings), server.url, 8000, rounds=2)
    for split, takes in zip(splits, [("10", "11", "12"), ("5",), ("0",)], strict=True):
        uses = collections.Counter()
        for string in split:
            speaker, _, parts = string.id.split("-")
            files = [recordings / f"{part.replace('_', f'_{speaker}_')}.wav" for part in parts.split("+")]
            assert string.text.split() == [fsdd.WORDS[int(file.name[0])] for file in files]
            assert torch.equal(torch.cat(string.audio), torch.cat([read_audio(file, 8000) for file in files]))
            uses.update(files)
        assert uses == {file: 2 for take in takes for file in recordings.glob(f"*_{take}.wav")}


def test_a_url_is_refused_as_the_data_folder(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match="not a URL"):
        fsdd.isolated_digits("s3://bucket/digits", server.url, 8000)
    assert not any(tmp_path.iterdir())
