"""Platform-specific operations: paths, files, locks, processes and git."""
