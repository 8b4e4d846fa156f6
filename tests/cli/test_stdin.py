"""Tests of `segue ask` when the parent process leaves stdin open."""

import os
import socket
import sys

import pytest

from segue.cli import ask


@pytest.fixture
def build_prompt(workspace, monkeypatch):
    monkeypatch.setattr(ask, "_STDIN_TIMEOUT_SECONDS", 0)

    def build_prompt(descriptor, *words):
        with open(descriptor) as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            parts = ask._build_prompt(list(words), str(workspace), lambda path: None)
        return "".join(part.text for part in parts)

    return build_prompt


def create_socket_pair():
    return [end.detach() for end in socket.socketpair()]


def test_idle_socket_is_ignored_with_notice(build_prompt, capsys):
    read_fd, write_fd = create_socket_pair()
    assert build_prompt(read_fd, "hi") == "hi"
    os.close(write_fd)
    assert "Ignoring stdin" in capsys.readouterr().err


def test_socket_data_is_appended_to_prompt(build_prompt):
    read_fd, write_fd = create_socket_pair()
    os.write(write_fd, b"data")
    os.close(write_fd)
    assert "<stdin>\ndata" in build_prompt(read_fd, "hi")


@pytest.mark.parametrize(("create_pair", "words"), [(os.pipe, ["hi"]), (create_socket_pair, [])])
@pytest.mark.parametrize("early_data", [b"", b"early "])
def test_stdin_has_no_timeout_for_pipe_or_missing_prompt(
    build_prompt, monkeypatch, create_pair, words, early_data
):
    read_fd, write_fd = create_pair()
    os.write(write_fd, early_data)

    def write_after_notice(notice):
        assert "`</dev/null`" in notice
        os.write(write_fd, b"late")
        os.close(write_fd)

    monkeypatch.setattr(ask, "print_notice", write_after_notice)
    assert "late" in build_prompt(read_fd, *words)
