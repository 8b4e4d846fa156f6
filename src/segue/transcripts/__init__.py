"""Discovers, imports and exports the session files of other coding agents."""
