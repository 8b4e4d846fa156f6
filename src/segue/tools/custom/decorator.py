"""The `@tool` decorator for Python tools. See docs/custom-tools.md."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
P = ParamSpec("P")
R = TypeVar("R")


class ToolDefinition(Generic[P, R]):
    """A function with its tool metadata and hooks. A direct call does not run the hooks."""

    def __init__(
        self, function: Callable[P, R], name: str | None, description: str | None, read_only: bool
    ) -> None:
        functools.update_wrapper(self, function)
        self.function, self.description, self.read_only = function, description, read_only
        self.name = name or function.__name__
        self.hooks: dict[str, list[Function]] = defaultdict(list)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def pre_load(self) -> Callable[[F], F]:
        """Register `hook()`, which disables the tool by returning False."""
        return self._create_hook_decorator("pre_load")

    def after_load(self) -> Callable[[F], F]:
        """Register `hook()`, which runs after all `pre_load` hooks have passed."""
        return self._create_hook_decorator("after_load")

    def pre_execute(self) -> Callable[[F], F]:
        """Register `hook(args)`, which returns replacement arguments, or None to keep them."""
        return self._create_hook_decorator("pre_execute")

    def after_execute(self) -> Callable[[F], F]:
        """Register `hook(result, args)`, which returns a replacement result, or None to keep it."""
        return self._create_hook_decorator("after_execute")

    def on_error(self) -> Callable[[F], F]:
        """Register `hook(error, phase, args, result)`, which observes but cannot handle errors."""
        return self._create_hook_decorator("on_error")

    def _create_hook_decorator(self, phase: str) -> Callable[[F], F]:
        def register_hook(hook: F) -> F:
            self.hooks[phase].append(hook)
            return hook

        return register_hook


AnyToolDefinition = ToolDefinition[..., Any]


@overload
def tool(name: Callable[P, R]) -> ToolDefinition[P, R]: ...
@overload
def tool(
    name: str | None = None, *, description: str | None = None, read_only: bool = False
) -> Callable[[Callable[P, R]], ToolDefinition[P, R]]: ...
def tool(
    name: Function | str | None = None, *, description: str | None = None, read_only: bool = False
) -> object:
    """Define a tool, as `@tool`, `@tool("a.name")` or `@tool(name=..., description=...)`.

    `read_only` declares that the function has no side effects, so it runs without approval in
    every mode.
    """
    if callable(name):
        return ToolDefinition(name, None, description, read_only)
    return lambda function: ToolDefinition(function, name, description, read_only)
