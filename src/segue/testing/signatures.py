"""Generates ids, and reasoning signatures that only the issuing dialect and account accept."""

import base64
import hmac
import itertools
import json
from typing import Any

from segue.testing.script import Request

MAC_BYTES = 32
encode_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class SignatureIssuer:
    """Issues and verifies stateless tokens, each an HMAC followed by the reasoning text."""

    def __init__(self) -> None:
        self.account = 0
        self.paused_blocks: set[str] = set()  # The final blocks of paused turns.
        self.reasoning_ids_by_item: dict[str, str] = {}  # Responses item id to reasoning item id.
        self.stored_reasoning_items: set[tuple[str, int, str]] = (
            set()
        )  # dialect, account, reasoning item id
        self._id_counter = itertools.count()

    def generate_id(self, prefix: str, length: int = 24) -> str:
        digest = hmac.digest(b"id", b"%d" % next(self._id_counter), "sha512")
        return prefix + base64.b64encode(digest, b"Az").decode()[:length]

    def create_token(
        self, request: Request, content: Any, reasoning: str, binding: str = ""
    ) -> str:
        """Return a token that encodes `reasoning` and `binding`, valid only with `content`."""
        payload = encode_canonical_json([reasoning, binding]).encode()
        return base64.b64encode(self._compute_mac(request, content, payload) + payload).decode()

    def verify_token(self, request: Request, content: Any, token: str) -> bool:
        token_bytes = decode_base64(token)
        return hmac.compare_digest(
            token_bytes[:MAC_BYTES], self._compute_mac(request, content, token_bytes[MAC_BYTES:])
        )

    def _compute_mac(self, request: Request, content: Any, payload: bytes) -> bytes:
        key = f"{request.dialect} {request.protocol} {self.account}".encode()
        return hmac.digest(key, encode_canonical_json(content).encode() + payload, "sha256")


def decode_base64(data: str) -> bytes:
    """Decode `data` as standard or URL-safe base64. Return empty bytes for invalid `data`.

    Google's SDK converts one alphabet to the other.
    """
    try:
        return base64.b64decode(data.replace("-", "+").replace("_", "/"), validate=True)
    except ValueError:
        return b""


def parse_token(token: str) -> tuple[str, str]:
    """Return (reasoning, binding) from `token` without verifying it; both are empty if invalid."""
    try:
        reasoning, binding = json.loads(decode_base64(token)[MAC_BYTES:])
    except (ValueError, TypeError):
        return "", ""
    return reasoning, binding
