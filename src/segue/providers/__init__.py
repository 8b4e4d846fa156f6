"""Conversion between the session log and provider wire formats, and the HTTP transport."""
