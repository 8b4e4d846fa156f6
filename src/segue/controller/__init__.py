"""The interface between frontends and the agent: operations go in, serializable events come out.

Frontends import this package instead of `segue.agent` and the packages below it. Importing it loads
no slash command, because `segue ask` imports it.
"""

from segue.agent.factory import AgentOptions
from segue.agent.project import ProjectContext, open_project
from segue.agent.target_selection import list_ready_targets, select_target
from segue.backends.retries import limit_retries
from segue.controller.channel import SessionClient
from segue.controller.session import SessionController, open_controller

__all__ = [
    "AgentOptions",
    "ProjectContext",
    "SessionClient",
    "SessionController",
    "limit_retries",
    "list_ready_targets",
    "open_controller",
    "open_project",
    "select_target",
]
