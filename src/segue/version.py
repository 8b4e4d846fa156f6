"""The package version, in a separate module to avoid an import cycle."""

__version__ = "0.1.0"
