"""The MCP client. The SDK takes a second to import, so `connection` is imported on first use."""
