"""Renders sessions as JSON, Markdown, HTML and terminal text, and imports the JSON form."""
