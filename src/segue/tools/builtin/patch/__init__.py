"""The `apply_patch` tool, which applies patches in the `*** Begin Patch` format."""
