"""Generates and validates human-readable session ids."""

import os
import re

from segue.core.errors import UsageError

_ADJECTIVES = """
amber ashen bold brave bright brisk calm clear clever coral crisp dapper deep dusky eager early
fair fleet fond fresh gentle glad golden grand green hardy hazel humble ivory jade jolly keen kind
lively lucky lunar mellow merry mild misty noble olive patient plain proud quick quiet rapid rosy
royal rustic sage sandy silver sleek snowy solar steady sunny swift tidy vivid warm witty
"""
_NOUNS = """
alder aspen badger beaver birch bison brook cedar comet condor crane cricket delta dolphin dune
eagle egret elk falcon fern finch fjord fox gannet gecko grove harbor hare heron ibis jay kestrel
lark lemur linnet lynx maple marten meadow moose newt orca osprey otter owl panda pine plover
puffin quail raven reef robin sparrow spruce stork swan tern thrush trout walrus willow wren yak
"""


def generate_name(attempt: int) -> str:
    """Return a random adjective-noun id, with a numeric suffix that grows from `attempt` 4 on."""
    adjective_byte, noun_byte, *suffix_bytes = os.urandom(8)
    adjectives, nouns = _ADJECTIVES.split(), _NOUNS.split()
    name = f"{adjectives[adjective_byte % len(adjectives)]}-{nouns[noun_byte % len(nouns)]}"
    return name if attempt < 4 else f"{name}-{int.from_bytes(suffix_bytes) % 10 ** (attempt // 4)}"


def validate_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise UsageError(
            f"{name!r} cannot be a session id. Use up to 64 letters, digits, '-', '_' and '.', "
            "starting with a letter or a digit."
        )
    return name
