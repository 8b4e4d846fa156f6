"""A lenient scripted model for installed agents, whose requests `FakeProvider` would reject."""

import json
import time
from collections import deque
from dataclasses import dataclass

from segue.testing import Call, Reply, Request
from segue.testing.frames import encode_frame, encode_json, truncate_frames
from segue.testing.provider import PROTOCOL_HANDLERS
from segue.testing.server import FakeHttpResponse, LoopbackServer
from segue.testing.signatures import SignatureIssuer

PROTOCOLS = {
    "/messages": ("anthropic", "anthropic"),
    "/responses": ("openai", "responses"),
    "/chat/completions": ("vllm", "chat"),
    ":streamGenerateContent": ("google", "gemini"),
}
USAGE_LIMIT = "limit"  # a script step that reports an exhausted usage window


@dataclass
class StalledReply:
    """A script step that streams the start of `text` and then stalls."""

    text: str


class ScriptedAgentModel:
    def __init__(self):
        self.steps = deque()
        self.requests = []  # decoded JSON request bodies
        self.headers = []
        self.used_fraction = 0.4
        self.resets_at = int(time.time()) + 3600
        self.server = LoopbackServer(self._handle_request)
        self.url = f"http://127.0.0.1:{self.server.port}"
        self._signature_issuer = SignatureIssuer()

    def script(self, *steps):
        """Queue `steps`. A string becomes a text reply, and a `Call` a reply with that call."""
        for step in steps:
            if isinstance(step, Call):
                step = Reply("On it.", calls=[step])
            self.steps.append(
                Reply(step) if isinstance(step, str) and step != USAGE_LIMIT else step
            )

    def count_in_last_request(self, *substrings):
        """Return the number of occurrences of each of `substrings` in the last request body."""
        return [json.dumps(self.requests[-1]).count(substring) for substring in substrings]

    def _handle_request(self, http_request):
        path = http_request.path.partition("?")[0]
        matching_routes = [names for suffix, names in PROTOCOLS.items() if path.endswith(suffix)]
        if not (matching_routes or path == "/fake-agent"):
            return FakeHttpResponse(b"{}", 404)
        body = json.loads(http_request.body)
        if "title generator" in json.dumps(body)[:2000]:  # opencode names each session
            step = Reply("A title")
        else:
            self.requests.append(body)
            self.headers.append(http_request.headers)
            step = self.steps.popleft() if self.steps else Reply("The script has no more steps.")
        if not matching_routes:
            return FakeHttpResponse(encode_json(self._encode_for_fake_agent(step)))
        if step == USAGE_LIMIT:
            return FakeHttpResponse(
                encode_json(self._create_quota_error(matching_routes[0][1])),
                429,
                self._create_usage_headers(1),
            )
        request = Request(
            *matching_routes[0], body.get("model", "m"), http_request.path, body=body, stream=True
        )
        request.tokens = 100
        is_stalled = isinstance(step, StalledReply)
        reply = Reply(step.text) if is_stalled else step
        frames = (
            PROTOCOL_HANDLERS[request.protocol]
            .create_response(request, reply, self._signature_issuer)
            .frames
        )
        frames = truncate_frames(frames) if is_stalled else frames
        chunks = [encode_frame(_adapt_codex_call(frame), request.protocol) for frame in frames]
        return FakeHttpResponse(
            chunks,
            200,
            self._create_usage_headers(self.used_fraction),
            "silence" if is_stalled else None,
        )

    def _encode_for_fake_agent(self, step):
        window = {
            "used_fraction": 1 if step == USAGE_LIMIT else self.used_fraction,
            "resets_at": self.resets_at,
        }
        if step == USAGE_LIMIT:
            return window
        calls = [{"name": call.name, **call.arguments} for call in getattr(step, "calls", ())]
        return window | {
            "text": step.text,
            "calls": calls,
            "is_stalled": isinstance(step, StalledReply),
        }

    def _create_quota_error(self, protocol):
        error = {"message": "You exceeded your current quota."}
        if protocol == "gemini":
            violation = {"quotaId": "GenerateRequestsPerDayPerProjectPerModel", "quotaValue": "50"}
            detail = {
                "@type": "type.googleapis.com/google.rpc.QuotaFailure",
                "violations": [violation],
            }
            error |= {"code": 429, "status": "RESOURCE_EXHAUSTED", "details": [detail]}
        elif protocol == "responses":
            error |= {"type": "usage_limit_reached", "resets_at": self.resets_at}
        else:
            error |= {"type": "rate_limit_error", "code": "insufficient_quota"}
        return {"type": "error", "error": error}

    def _create_usage_headers(self, used_fraction):
        claude_headers = {
            "status": "allowed" if used_fraction < 1 else "rejected",
            "representative-claim": "five_hour",
            "reset": self.resets_at,
            "5h-reset": self.resets_at,
            "5h-utilization": used_fraction,
        }
        codex_headers = {
            "used-percent": used_fraction * 100,
            "window-minutes": 300,
            "reset-at": self.resets_at,
        }
        headers = {f"anthropic-ratelimit-unified-{k}": str(v) for k, v in claude_headers.items()}
        return headers | {f"x-codex-primary-{k}": str(v) for k, v in codex_headers.items()}


def _adapt_codex_call(frame):
    """Add to `frame` the namespace or custom tool call format that Codex expects."""
    item = frame.data.get("item") if isinstance(frame.data, dict) else None
    if item and item.get("name") == "spawn_agent":
        return frame._replace(data=frame.data | {"item": item | {"namespace": "collaboration"}})
    if not item or item.get("name") != "exec":
        return frame
    source = json.loads(item["arguments"] or "{}").get("source", "")
    item = {"type": "custom_tool_call", "name": "exec", "call_id": item["call_id"], "input": source}
    return frame._replace(data=frame.data | {"item": item})
