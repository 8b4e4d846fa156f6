"""Report data and tables shared by CLI subcommands and slash commands."""
