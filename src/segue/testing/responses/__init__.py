"""The server side of the OpenAI Responses protocol."""

from segue.testing.responses.replies import create_response, create_stream_error
from segue.testing.responses.requests import parse_request, validate_request

__all__ = ["create_response", "create_stream_error", "parse_request", "validate_request"]
