"""Discovers SKILL.md skills. Names and descriptions are always sent, bodies only on demand."""

import os
import re
from collections.abc import Iterator
from itertools import islice

from msgspec import Struct, field

from segue.context.file_loader import ContextFileLoader, PathOrEntry, truncate_to_bytes
from segue.context.front_matter import FrontMatter
from segue.core.errors import UsageError
from segue.core.text import (
    format_count,
    replace_surrogates,
    suggest_closest_match,
    truncate_to_line,
)
from segue.host.paths import is_valid_path, is_within

LOAD_SKILL_TOOL_NAME = "load_skill"
MAX_SKILLS = 1000
_MAX_DEPTH = 3  # skills/GROUP/GROUP/NAME
_MAX_LISTED_FILES = 100
_DESCRIPTION_WIDTHS = (1024, 500, 250, 120, 60)  # 1024 is the limit of the SKILL.md format.


class Skill(Struct, frozen=True):
    name: str
    description: str
    body: str
    path: str  # The path of its SKILL.md file.
    is_user_level: bool = field(name="personal")
    is_model_invocable: bool = field(name="listed")  # If false, only the user can invoke it.

    @property
    def directory(self) -> str:
        return os.path.dirname(self.path)


def find_skill_files(file_loader: ContextFileLoader) -> Iterator[tuple[PathOrEntry, bool]]:
    """Yield (path, is_user_level) for each SKILL.md in the search roots of `file_loader`."""
    for root in file_loader.find_search_roots("skills"):
        for path in _walk_skill_files(file_loader, root.path, root.is_user_level, 0):
            yield path, root.is_user_level


def discover_skills(file_loader: ContextFileLoader) -> dict[str, Skill]:
    """Return the skills in the search roots of `file_loader`, keyed by lower-case name.

    Of duplicate names, the skill nearest the working directory takes precedence.
    """
    skills: dict[str, Skill] = {}
    files = find_skill_files(file_loader)
    for path, is_user_level in islice(files, MAX_SKILLS):
        try:
            skill = _read_skill(file_loader, path, is_user_level)
        except UsageError as error:
            file_loader.report_problem_once(error)
            continue
        existing_skill = skills.setdefault(skill.name.lower(), skill)
        if existing_skill is skill:
            continue
        if os.path.dirname(existing_skill.directory) == os.path.dirname(skill.directory):
            display_path = file_loader.workspace.abbreviate_path(path)
            existing_path = file_loader.workspace.abbreviate_path(existing_skill.path)
            file_loader.report_problem_once(
                f"{display_path} has the same name as {existing_path}. Rename one."
            )
    if next(files, None):
        file_loader.report_problem_once(
            f"Only the first {MAX_SKILLS:,} skills are loaded. Remove unused skills."
        )
    return dict(sorted(skills.items()))


def find_skill(skills: dict[str, Skill], name: str) -> Skill:
    if skill := skills.get(name.strip().lower()):
        return skill
    hint = (
        suggest_closest_match(name, [*skills])
        if skills
        else "Add one as .agents/skills/NAME/SKILL.md."
    )
    raise UsageError(f"There is no skill '{name}'. {hint}")


def format_skill_list(file_loader: ContextFileLoader, max_bytes: int) -> str | None:
    """Return the skill list in `max_bytes`, truncating descriptions before omitting skills."""
    skills = [skill for skill in discover_skills(file_loader).values() if skill.is_model_invocable]
    if not skills:
        return None
    for width in _DESCRIPTION_WIDTHS:
        listing = "".join(f"- {s.name}: {truncate_to_line(s.description, width)}\n" for s in skills)
        if (truncated_listing := truncate_to_bytes(listing, max_bytes)) == listing:
            break
    if omitted_count := len(skills) - truncated_listing.count("\n"):
        count_text = format_count(omitted_count, "skill")
        file_loader.report_problem_once(
            f"The skill list omits {count_text} to fit the context window."
        )
    elif width != _DESCRIPTION_WIDTHS[0]:
        file_loader.report_problem_once(
            f"Skill descriptions are truncated to {width} characters to fit the context window."
        )
    header = f"Before a task that one of these skills covers, call {LOAD_SKILL_TOOL_NAME}:"
    return f"{header}\n{truncated_listing.rstrip()}"


def format_skill_instructions(file_loader: ContextFileLoader, skill: Skill) -> str:
    files = list(islice(_list_bundled_files(file_loader, skill, ""), _MAX_LISTED_FILES + 1))
    if not files:
        return skill.body
    file_listing = ", ".join(files[:_MAX_LISTED_FILES]) + ", ..." * (len(files) > _MAX_LISTED_FILES)
    display_path = file_loader.workspace.abbreviate_path(skill.directory)
    label = f"Files in {display_path}, for {LOAD_SKILL_TOOL_NAME}'s `file`"
    return f"{skill.body}\n\n[{label}: {replace_surrogates(file_listing)}]"


def resolve_bundled_file(file_loader: ContextFileLoader, skill: Skill, name: str) -> str:
    """Return the real path of file `name`, which must be inside the directory of `skill`."""
    directory = os.path.realpath(skill.directory)
    real_path = os.path.realpath(os.path.join(directory, name)) if is_valid_path(name) else ""
    if not is_within(real_path, directory):
        raise UsageError(f"{name!r} is not in the skill's directory.")
    if file_loader.is_credential(real_path, is_user_level=skill.is_user_level):
        raise UsageError(f"{name} is a credential file, so it is not read.")
    return real_path


def _walk_skill_files(
    file_loader: ContextFileLoader, directory: PathOrEntry, is_user_level: bool, depth: int
) -> Iterator[PathOrEntry]:
    entries = file_loader.list_directory(directory, is_user_level=is_user_level)
    if skill_file := next((entry for entry in entries if entry.name.lower() == "skill.md"), None):
        yield skill_file
    # Symlinks are followed only at depth 0, so a symlink cycle cannot multiply the traversal.
    if depth == 0 or (not skill_file and depth < _MAX_DEPTH):
        for entry in entries:
            if os.path.isdir(entry) and (depth == 0 or not entry.is_symlink()):
                yield from _walk_skill_files(file_loader, entry, is_user_level, depth + 1)


def _read_skill(file_loader: ContextFileLoader, file: PathOrEntry, is_user_level: bool) -> Skill:
    path = os.fspath(file)
    front_matter = FrontMatter(
        file_loader.read_text(file, is_user_level=is_user_level),
        file_loader.workspace.abbreviate_path(path),
    )
    if not front_matter.is_present:
        raise front_matter.create_error(
            "", "SKILL.md must start with front matter: `name:` and `description:` in `---` lines."
        )
    name = front_matter.get_text("name") or os.path.basename(os.path.dirname(path))
    if not re.fullmatch(r"\w[\w .:+-]{0,63}", name):
        raise front_matter.create_error(
            "name", f"a skill's name must be 1 to 64 letters, digits or hyphens, not {name!r}."
        )
    if not (description := front_matter.get_text("description")):
        raise front_matter.create_error(
            "description", "`description:` is required. State when the skill applies."
        )
    disable_flag = front_matter.get_text("disable-model-invocation").lower()
    is_model_invocable = disable_flag not in ("true", "yes", "on")
    return Skill(
        name,
        description,
        front_matter.body.strip() or description,
        path,
        is_user_level,
        is_model_invocable,
    )


def _list_bundled_files(
    file_loader: ContextFileLoader, skill: Skill, subdirectory: str
) -> Iterator[str]:
    for entry in file_loader.list_directory(
        os.path.join(skill.directory, subdirectory), is_user_level=skill.is_user_level
    ):
        name = os.path.join(subdirectory, entry.name)
        if not entry.is_dir(follow_symlinks=False):
            yield from [name] if name.lower() != "skill.md" else []
        elif entry.name not in ("node_modules", "__pycache__") and name.count("/") < _MAX_DEPTH:
            yield from _list_bundled_files(file_loader, skill, name)
