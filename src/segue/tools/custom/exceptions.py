"""Handling of the exceptions that Python tool code raises."""

TOOL_EXCEPTIONS = (Exception, SystemExit)  # `sys.exit` in a tool fails only that call.


def format_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
