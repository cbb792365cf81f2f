import os
import socket
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from speakerid.errors import SpeakerIdError
from speakerid.files import atomic_write, check_output, is_stream


def write_text(path, text):
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@pytest.mark.parametrize("mode", ["a", "w"])
def test_redirected_stdout_keeps_content_and_order(mode, tmp_path):
    script = (
        "from speakerid.files import atomic_write\n"
        "print('before')\n"
        "with atomic_write('/dev/stdout') as path: path.write_text('content\\n')\n"
        "print('after')\n"
    )
    path = tmp_path / "all.txt"
    with path.open(mode) as file:
        print("earlier", file=file, flush=True)
        subprocess.run([sys.executable, "-c", script], stdout=file, check=True)
    assert path.read_text() == "earlier\nbefore\ncontent\nafter\n"
    assert list(tmp_path.iterdir()) == [path]


def test_symlink_to_descriptor_is_stream(tmp_path):
    path, link = tmp_path / "all.txt", tmp_path / "link.txt"
    path.write_text("earlier ")
    with path.open("a") as file:
        link.symlink_to(f"/dev/fd/{file.fileno()}")
        assert is_stream(link) and not is_stream(path)
        write_text(link, "later")
    assert path.read_text() == "earlier later" and link.is_symlink()


def test_read_only_descriptor_is_not_modified(tmp_path):
    path = tmp_path / "input.txt"
    path.write_text("earlier")
    with path.open() as file, pytest.raises(SpeakerIdError, match="cannot write"):
        write_text(f"/dev/fd/{file.fileno()}", "later")
    assert path.read_text() == "earlier"


def test_named_pipe_receives_only_complete_output(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary_path:
            temporary_path.write_text("partial")
            raise KeyboardInterrupt
        write_text(path, "complete")
        assert pipe.read() == "complete"
    assert path.is_fifo() and list(tmp_path.iterdir()) == [path]


def test_socket_file_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
        with pytest.raises(SpeakerIdError, match="cannot write"):
            write_text("socket", "content")
    assert (tmp_path / "socket").is_socket()


def test_symlink_to_file_is_kept_and_target_is_replaced(tmp_path):
    path, link = tmp_path / "target.txt", tmp_path / "link.txt"
    path.touch(0o640)
    link.symlink_to(path)
    write_text(link, "content")
    assert link.is_symlink() and path.read_text() == "content"
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_unencodable_text_preserves_existing_file(tmp_path):
    path = tmp_path / "out.txt"
    path.write_text("earlier")
    with pytest.raises(SpeakerIdError, match=r"cannot encode 'Zo\\udceb' as utf-8"):
        write_text(path, "Zo\udceb")
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]


def test_directory_and_database_are_rejected_as_output(tmp_path):
    with closing(sqlite3.connect(tmp_path / "home.db")) as connection:
        connection.execute("CREATE TABLE speakers (name)")
    for path, message in (tmp_path, "is a directory"), (tmp_path / "home.db", "is a database"):
        with pytest.raises(SpeakerIdError, match=message):
            check_output(path)
        with pytest.raises(SpeakerIdError, match=message):
            write_text(path, "content")


def test_only_regular_file_conflicts_with_input(tmp_path):
    (path := tmp_path / "trials.txt").touch()
    with pytest.raises(SpeakerIdError, match="is also an input"):
        check_output(path, [None, path])
    check_output(os.devnull, [os.devnull])
