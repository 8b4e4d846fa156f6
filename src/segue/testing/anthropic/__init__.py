"""The server side of the Anthropic Messages protocol."""

from segue.testing.anthropic.replies import create_response, create_stream_error
from segue.testing.anthropic.requests import parse_request, validate_request

__all__ = ["create_response", "create_stream_error", "parse_request", "validate_request"]
