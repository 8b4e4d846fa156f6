"""Session storage in SQLite, with full-text search and monthly archive files."""
