"""Tests that the fake accepts and rejects recorded requests as the real providers did."""

import json
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from segue.testing.dialects import DIALECTS

RECORDINGS_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "recordings"
# The fake cannot verify real signatures. It checks them last, after all structural rules.
SIGNATURE_ERROR_PATTERN = r"Invalid `signature`|Corrupted thought signature|could not be verified"
TRUNCATED_IMAGE_PATTERN = r"(/9j/|_9j_|iVBOR)[^\"]*?\.\.\.\[\d+ characters cut\]"
REJECTION_NAMES = ("bad-key", "xhigh-unsupported", "rejects-interleaved", "modified-history")

pytestmark = pytest.mark.skipif(
    not RECORDINGS_DIRECTORY.is_dir(), reason="../shared/recordings is absent"
)


def get_dialect(path):
    provider = path.name.partition(".")[0]
    return "google" if provider == "gemini" else provider


def parametrize_recordings(*name_fragments):
    paths = [
        path
        for path in sorted(RECORDINGS_DIRECTORY.glob("*/*.json"))
        if get_dialect(path) in DIALECTS
    ]
    selected_paths = [
        path for path in paths if any(fragment in path.name for fragment in name_fragments)
    ]
    return pytest.mark.parametrize("path", selected_paths, ids=lambda path: path.stem)


def replay_recording(client, path, headers=None):
    def create_replacement_image(match):
        return client.create_base64_image(image_format="PNG" if match[1] == "iVBOR" else "JPEG")

    recording = json.loads(
        re.sub(TRUNCATED_IMAGE_PATTERN, create_replacement_image, path.read_text(encoding="utf-8"))
    )
    url = urlsplit(recording["request"]["url"])
    # Azure's inference endpoint is not simulated, but it accepts the same bodies.
    target = url.path.replace("/models/chat/", "/openai/v1/chat/")
    body = recording["request"]["body"]
    response = client.send_request(f"/{get_dialect(path)}{target}?{url.query}", body, headers)
    return response, recording["response"]


@parametrize_recordings(".stream.", ".json.", ".streamerror.")
def test_recorded_accepted_request_passes_validation(client, fake, path):
    response, _ = replay_recording(client, path)
    assert response.status == 200 or re.search(SIGNATURE_ERROR_PATTERN, fake.rejections[0]), (
        response.text
    )


@parametrize_recordings(*REJECTION_NAMES)
def test_recorded_rejected_request_gets_the_recorded_error(client, path):
    invalid_key_headers = {"authorization": "Bearer invalid-key", "x-goog-api-key": "invalid-key"}
    response, recorded_response = replay_recording(
        client, path, invalid_key_headers if "bad-key" in path.name else None
    )
    actual, expected = response.json, json.loads(recorded_response["body"])
    assert response.status == recorded_response["status"]
    assert actual.keys() == expected.keys()
    for body in (actual, expected):
        body.get("error", {}).pop("details", None)
    assert actual.get("error", actual) == expected.get("error", expected)
