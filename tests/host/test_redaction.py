"""Redaction of secrets by format, in complete and in streamed text."""

import base64
import random

import pytest

from segue.host.secrets import MASK, StreamRedactor, redact_secrets

BODY = "A1b2" * 12
KEY_DATA = base64.b64encode(random.Random(1).randbytes(160)).decode().replace("+", "p")
KEY_LINES = [
    "-----BEGIN RSA PRIVATE KEY-----",
    *(KEY_DATA[index : index + 64] for index in range(0, len(KEY_DATA), 64)),
    "-----END RSA PRIVATE KEY-----",
]
MASKED_KEY_LINES = [KEY_LINES[0], *[MASK] * 4, KEY_LINES[-1]]
KNOWN_VALUE = "a-known-value-of-no-format"
TOKENS = [
    f"sk-ant-api03-{BODY}",
    "sk-" + "0f" * 16,
    f"AIza{BODY[:35]}",
    f"ghp_{BODY[:36]}",
    f"github_pat_{BODY}",
    f"xoxb-123-{BODY}",
    "AKIA" + "A1B2" * 4,
    f"eyJ{BODY}.eyJ{BODY}.{BODY}",
    KNOWN_VALUE,
]


@pytest.mark.parametrize("token", TOKENS)
@pytest.mark.parametrize(
    "template", ["Use `{}`; go on.", "https://{}@host/a", '"a\\n{}"', "\x1b[31m{}\x1b[0m", "t%3D{}"]
)
def test_token_is_masked(template, token):
    assert redact_secrets(template.format(token), [KNOWN_VALUE]) == template.format(MASK)


@pytest.mark.parametrize(
    "password", ["hunter2", "s3cr3t%21", "p@ss:w0rd#1", "$2b$10", "wJal/K7M+x", BODY]
)
@pytest.mark.parametrize(
    "template",
    [
        "URL=postgres://app:{}@db:5432/app",
        "'redis://:{}@[::1]'",
        "smtp://a@b.org:{}@example.com",
        r'"postgres:\/\/app:{}@db"',
    ],
)
def test_url_password_is_masked(template, password):
    assert redact_secrets(template.format(password), ()) == template.format(MASK)


@pytest.mark.parametrize(
    "password",
    [
        *("password", "PASSWORD", "pass", "mysecretpassword", "your_password_here", "changeme"),
        *("${DB_PASS}", "${DB_PASS:-a}", "$DB_PASS", "$(cat)", "%DB_PASS%", "DB_PASSWORD"),
        *("{password}", "{}", "{{pw}}", "#{pw}", "%s", "%(password)s", "<password>", "[password]"),
        *("*****", "xxxxx", "user"),
    ],
)
def test_placeholder_password_is_not_masked(password):
    url = f"postgres://user:{password}@localhost/db"
    assert redact_secrets(url, ()) == url


@pytest.mark.parametrize(
    "text",
    [
        "Set the key to sk-... or sk-your-key-goes-right-here.",
        "The task-runner-for-the-v2-pipeline is at commit " + "3f" * 20,
        "Such a file starts with `-----BEGIN PRIVATE KEY-----`, and so on.",
        "AKIAIOSFODNN7EXAMPLE ghp_" + "x" * 36,
        "sk-ecdsa-sha2-nistp256-cert-v01@openssh.com",
        "http://localhost:4873/@scope/name http://host:8080?to=a@b.org",
        "https://host:port/path/a@b npm://name:latest/@scope",
        '["http://host:8080","a@b.org"] docker://alpine:3.20.1@sha256:3f3f',
        "\n".join(KEY_LINES).replace("RSA PRIVATE KEY", "CERTIFICATE"),
    ],
)
def test_text_resembling_secret_is_not_masked(text):
    assert redact_secrets(text, ()) == text


@pytest.mark.parametrize(
    "template",
    [
        "{line}\n",
        "{line}\r\n",
        "{number}\t{line}\n",
        "+{line}\n",
        "-{line}\n",
        "a/b.py:{number}:{line}\n",
        "{line}\\n",
        '  "{line}\\n" +\n',
    ],
)
def test_masked_private_key_preserves_lines_and_prefixes(template):
    def format_lines(lines):
        return "".join(template.format(number=n, line=line) for n, line in enumerate(lines, 1))

    assert redact_secrets(format_lines(KEY_LINES), ()) == format_lines(MASKED_KEY_LINES)


def test_masked_multiline_value_preserves_line_count():
    assert redact_secrets("a first line\nsecond b", ["first line\nsecond"]) == f"a {MASK}\n{MASK} b"


def test_excerpt_is_masked_using_surrounding_context():
    text = "\n".join([*KEY_LINES, f"ghp_{BODY} end"])
    for start, end, expected in [(100, 110, MASK), (-20, len(text), f"{MASK} end")]:
        assert (
            redact_secrets(text[start:end], (), before=text[:start], after=text[end:]) == expected
        )


@pytest.mark.parametrize("seed", range(30))
def test_stream_redaction_is_independent_of_chunk_boundaries(seed):
    generator = random.Random(seed)
    parts = [*TOKENS, "\n".join(KEY_LINES), "\\n".join(KEY_LINES), "amqp://app:A1b2A1b2@host", "é"]
    generator.shuffle(parts)
    text = "".join(part + generator.choice(" \n,") for part in parts)
    redactor, output, index = StreamRedactor([KNOWN_VALUE]), "", 0
    while index < len(text):
        chunk_size = generator.randint(1, generator.choice([2, 20, 200]))
        output += redactor.feed(text[index : index + chunk_size])
        index += chunk_size
    output += redactor.feed("", is_final=True)
    # The first characters of a token's public prefix may precede its mask.
    prefixes = ("sk-", "AIza", "gh", "github_pat_", "xox", "AKIA", "eyJ")
    for prefix in sorted((p[:n] for p in prefixes for n in range(1, len(p))), reverse=True):
        output = output.replace(prefix + MASK, MASK)
    assert output == redact_secrets(text, [KNOWN_VALUE])


@pytest.mark.parametrize("text", ["test_a.py ....", "ready", "Name:", "see http://host/a"])
def test_incomplete_line_without_secret_is_not_buffered(text):
    assert StreamRedactor(()).feed(text) == text


def test_buffering_of_unterminated_token_is_bounded():
    redactor = StreamRedactor(())
    assert MASK in "".join(redactor.feed(chunk) for chunk in ["ghp_", *[BODY * 100] * 8])
