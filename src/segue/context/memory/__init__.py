"""The per-project Markdown memory file, and the Obsidian vault that links projects."""
