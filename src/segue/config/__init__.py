"""Settings, server presets, credentials and project trust."""
