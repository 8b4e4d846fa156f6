"""Provider-neutral types: log entries, events, errors and interfaces. No module here does I/O."""
