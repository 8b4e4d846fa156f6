"""User-defined tools in YAML and Python files. See docs/custom-tools.md."""
