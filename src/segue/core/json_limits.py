"""A depth limit for untrusted JSON, which prevents stack overflows in recursive traversals."""

MAX_DEPTH = 64


def exceeds_max_depth(value: object, max_depth: int = MAX_DEPTH) -> bool:
    level_values = [value]
    for _ in range(max_depth):
        level_values = [
            child
            for container in level_values
            if isinstance(container, dict | list | tuple)
            for child in (container.values() if isinstance(container, dict) else container)
        ]
        if not level_values:
            return False
    return True
