"""The four wire protocols. A codec encodes requests and decodes replies; it does no I/O."""

from importlib import import_module

from segue.providers.codecs.base import Codec
from segue.providers.targets import Target


def create_codec(target: Target) -> Codec:
    # Imported by name, so that a run loads only the protocol that it uses.
    codec: Codec = import_module(f"{__name__}.{target.server.protocol}").CODEC(target)
    return codec
