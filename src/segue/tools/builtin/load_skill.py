"""The `load_skill` tool, which returns a skill's instructions or one of its bundled files."""

import functools
from typing import Annotated

from msgspec import Meta

from segue.context import skills
from segue.context.file_loader import ContextFileLoader
from segue.core.actions import SandboxGrant, ToolAction
from segue.core.errors import ToolError, UsageError
from segue.host.paths import is_within
from segue.tools.base import RawToolOutput, Tool, ToolArguments


class LoadSkillArguments(ToolArguments, frozen=True):
    name: str
    file: Annotated[str, Meta(description="Read this file of the skill instead")] = ""


class LoadSkillTool(Tool[LoadSkillArguments]):
    name = skills.LOAD_SKILL_TOOL_NAME
    description = "Get the instructions of a listed skill."
    arguments = LoadSkillArguments

    @functools.cached_property
    def _file_loader(self) -> ContextFileLoader:
        return ContextFileLoader(self.context.workspace, self.context.settings)

    def get_unavailable_reason(self) -> str | None:
        first_skill_file = next(skills.find_skill_files(self._file_loader), None)
        return None if first_skill_file else "there are no skills"

    def create_action(self, args: LoadSkillArguments) -> ToolAction:
        _, path = self._resolve_skill(args)
        # Read rules apply inside the workspace. Skill files outside the workspace need no approval.
        read_paths = (
            (path,) if args.file and is_within(path, self.context.workspace.directory) else ()
        )
        return ToolAction(
            summary=f"{args.name} {args.file}".strip(),
            read_paths=read_paths,
            has_side_effects=False,
        )

    async def run(self, args: LoadSkillArguments, grant: SandboxGrant) -> RawToolOutput:
        file_loader = self._file_loader
        skill, path = self._resolve_skill(args)
        if not args.file:
            return RawToolOutput(skills.format_skill_instructions(file_loader, skill))
        try:
            return RawToolOutput(file_loader.read_text(path, is_user_level=skill.is_user_level))
        except UsageError as error:
            raise ToolError(str(error)) from None

    def _resolve_skill(self, args: LoadSkillArguments) -> tuple[skills.Skill, str]:
        file_loader = self._file_loader
        try:
            skill = skills.find_skill(skills.discover_skills(file_loader), args.name)
            if not (skill.is_model_invocable or args.file):
                raise ToolError(
                    f"'{skill.name}' sets disable-model-invocation; only the user can load it."
                )
            path = skills.resolve_bundled_file(file_loader, skill, args.file) if args.file else ""
            return skill, path
        except UsageError as error:
            raise ToolError(str(error)) from None
