"""Backends that run installed coding agents as child processes."""
