"""The `search_history` tool, which searches messages that a compaction replaced."""

import asyncio

from segue.core.actions import SandboxGrant, ToolAction
from segue.tools.base import RawToolOutput, Tool, ToolArguments

_MAX_HITS = 5
_EXCERPT_CHARACTERS = 1200


class SearchHistoryArguments(ToolArguments, frozen=True):
    query: str


class SearchHistoryTool(Tool[SearchHistoryArguments]):
    name = "search_history"
    description = "Search by keywords this session's earlier messages, which a summary replaced."
    arguments = SearchHistoryArguments

    def create_action(self, args: SearchHistoryArguments) -> ToolAction:
        return ToolAction(summary=args.query, has_side_effects=False)

    async def run(self, args: SearchHistoryArguments, grant: SandboxGrant) -> RawToolOutput:
        from segue.store import search_index
        from segue.store.search import search_messages

        store = self.context.store
        session_info = store.find_session_by_key(self.context.session_key)
        for _ in search_index.update_index_in_batches(store, session_info):
            await asyncio.sleep(0)  # the SQLite connection is bound to this thread
        excerpt_width = max(100, min(_EXCERPT_CHARACTERS, self.limits.max_bytes // (_MAX_HITS + 1)))
        hits = search_messages(
            store,
            args.query,
            session_filter=session_info,
            limit=_MAX_HITS,
            excerpt_width=excerpt_width,
        )
        return RawToolOutput(
            "\n\n".join(map(str, hits)) or "No earlier message has any of these words."
        )
