"""Helpers for testing codecs and the projection without a server."""

import json
from importlib import import_module

import msgspec
from msgspec.structs import replace

from segue.config.loader import load_settings
from segue.config.settings import DeploymentConfig
from segue.core.entries import MessageEntry, SetupEntry
from segue.core.messages import TextPart, ToolResult, ToolSpec
from segue.providers.codecs import create_codec
from segue.providers.projection import Projection
from segue.providers.targets import resolve_target

TOOL = ToolSpec("look", "Look.", {"type": "object", "properties": {"at": {"type": "string"}}})
SETUP = SetupEntry("Be brief.", (TOOL,))


def decode_reply(protocol, chunks):
    decoder = import_module(f"segue.providers.codecs.{protocol}").CODEC.decoder_class()
    deltas = [delta for chunk in chunks for delta in decoder.feed(chunk)]
    final_deltas, reply = decoder.close()
    return deltas + final_deltas, reply


def encode_sse(*events):
    lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return "".join(f"data: {line}\n\n" for line in lines).encode()


def create_target(name, **deployment):
    settings = load_settings("/nowhere").settings
    if not deployment:
        return resolve_target(settings, name)
    server, _, model = name.partition(":")
    deployment_config = msgspec.convert(
        {"server": server, "model": model, **deployment}, DeploymentConfig
    )
    return resolve_target(replace(settings, deployments={"test": deployment_config}), "test")


def build_view(entries, target):
    return Projection(entries, target, create_codec(target).history_constraints).build_view()


def build_body(entries, target, **view_fields):
    return json.loads(
        create_codec(target).build_request(replace(build_view(entries, target), **view_fields)).body
    )


def create_user_message(*parts):
    return MessageEntry("user", tuple(TextPart(p) if isinstance(p, str) else p for p in parts))


def create_result_message(call_id, *content, is_error=False):
    parts = tuple(TextPart(p) if isinstance(p, str) else p for p in content)
    return MessageEntry("tool", (ToolResult(call_id, "look", parts, is_error),))


def append_reply(entries, target, *parts, stop="end"):
    """Return `entries` plus a reply from `target` whose `prefix` is the digest of its request."""
    parts = tuple(TextPart(p) if isinstance(p, str) else p for p in parts)
    return [
        *entries,
        MessageEntry(
            "assistant", parts, target.origin, stop, prefix=build_view(entries, target).digest
        ),
    ]
