"""Backends that execute a turn: model APIs and installed agents."""

from segue.backends.base import Backend
from segue.backends.model_api import ModelApiBackend
from segue.config.settings import Settings
from segue.providers.targets import Target


def create_backend(target: Target, settings: Settings) -> Backend:
    """Return the backend for `target`. Processes and connections are opened on first use."""
    if target.server.is_agent:
        from segue.backends.installed.backend import InstalledAgentBackend

        return InstalledAgentBackend(target, settings)
    return ModelApiBackend(target, settings)
