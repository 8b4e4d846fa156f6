"""Tool execution: the executor, the registry, hooks, and built-in, custom and MCP tools."""
