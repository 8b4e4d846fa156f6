"""Selection of the declared tools that are sent to a model."""

import re

from segue.core.messages import ToolSpec

_PATCH_TRAINED_MODELS = r"gpt-(4\.1|[5-9]|oss)|codex|(^|/)o[3-9]"


def select_tools(tools: tuple[ToolSpec, ...], model: str) -> tuple[ToolSpec, ...]:
    """Remove `apply_patch` from `tools` if they include `edit_file` and `model` prefers that.

    Only the models that match `_PATCH_TRAINED_MODELS` are trained on `apply_patch`.

    The `SetupEntry` is unchanged, so switching to another model and back invalidates no cache.
    """
    has_alternative = any(tool.name == "edit_file" for tool in tools)
    if not has_alternative or re.search(_PATCH_TRAINED_MODELS, model.lower()):
        return tools
    return tuple(tool for tool in tools if tool.name != "apply_patch")
