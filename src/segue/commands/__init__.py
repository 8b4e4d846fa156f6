"""Slash commands, shared by every frontend."""
