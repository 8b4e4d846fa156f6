"""Sandboxes that restrict commands to their granted access. See docs/sandbox.md."""
