import asyncio

from segue.agent.factory import AgentOptions, open_agent
from segue.agent.project import open_project
from segue.core.events import NullFrontend


def test_session_without_entries_is_deleted_when_the_agent_closes(fake, workspace):
    async def open_and_close_agent():
        async with open_agent(AgentOptions(directory=str(workspace)), NullFrontend()) as agent:
            return agent.session.info.key

    session_key = asyncio.run(open_and_close_agent())

    with open_project(str(workspace)) as project:
        assert project.store.select_sessions("WHERE key = ?", session_key) == []
