"""Table of the coding agents installed on this machine."""

from segue.backends.installed.discovery import InstalledAgentInfo
from segue.core.events import TableOutput


def format_agents(statuses: list[InstalledAgentInfo]) -> TableOutput:
    rows = [
        (
            status.name,
            status.state,
            "yes" if status.is_supported else "no",
            "; ".join(filter(None, (", ".join(status.capabilities), status.note))),
        )
        for status in statuses
    ]
    return TableOutput("", ("Agent", "State", "Driven", "Capabilities"), rows)
