"""The server side of the Chat Completions protocol and its dialects."""

from segue.testing.chat.replies import create_response, create_stream_error
from segue.testing.chat.requests import parse_request, validate_request

__all__ = ["create_response", "create_stream_error", "parse_request", "validate_request"]
