"""The `ask_user` tool, which sends a question from the model to the frontend."""

from typing import Annotated

from msgspec import Meta

from segue.core.actions import SandboxGrant, ToolAction
from segue.core.events import Choice, Question
from segue.core.text import truncate_to_line
from segue.tools.base import RawToolOutput, Tool, ToolArguments

_FREE_TEXT_CHOICE = Choice("o", "Something else", takes_text=True)


class AskUserArguments(ToolArguments, frozen=True):
    question: Annotated[str, Meta(min_length=1, max_length=2000)]
    choices: Annotated[tuple[str, ...], Meta(max_length=9)] = ()


class AskUserTool(Tool[AskUserArguments]):
    name = "ask_user"
    description = (
        "Ask the user for a decision that you cannot make yourself."
        " They pick a choice or answer in their own words."
    )
    arguments = AskUserArguments

    def get_unavailable_reason(self) -> str | None:
        return None if self.context.frontend.can_ask else "the frontend is not interactive"

    def create_action(self, args: AskUserArguments) -> ToolAction:
        return ToolAction(summary=truncate_to_line(args.question), has_side_effects=False)

    async def run(self, args: AskUserArguments, grant: SandboxGrant) -> RawToolOutput:
        labels = {str(number): label for number, label in enumerate(args.choices, 1)}
        choices = (*(Choice(key, label) for key, label in labels.items()), _FREE_TEXT_CHOICE)
        # The title distinguishes this question from segue's approval prompts.
        question = Question("The model asks", choices, args.question, call_id=self.context.call_id)
        answer = await self.context.frontend.ask_question(question)
        answer_parts = [labels.get(answer.key, ""), answer.text.strip()] if answer else []
        if not any(answer_parts):
            return RawToolOutput("The user gave no answer.")
        return RawToolOutput("The user answered: " + "\n".join(filter(None, answer_parts)))
