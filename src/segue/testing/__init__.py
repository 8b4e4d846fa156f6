"""A scripted model provider on loopback that rejects the requests that real providers reject."""

from segue.testing.provider import FakeProvider
from segue.testing.script import Call, Fault, Reply, Request, Step

__all__ = ["Call", "FakeProvider", "Fault", "Reply", "Request", "Step"]
