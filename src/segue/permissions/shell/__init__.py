"""Parsing and static analysis of shell command lines."""
