"""The server side of the Gemini generateContent protocol."""

from segue.testing.gemini.replies import create_response, create_stream_error
from segue.testing.gemini.requests import parse_request, validate_request

__all__ = ["create_response", "create_stream_error", "parse_request", "validate_request"]
