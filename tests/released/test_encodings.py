"""Pins the encoded tags, field names and field order of stored, hashed and printed types.

A failure means that a format changed. If the change is intended and old data still decodes,
copy the new lines into encodings.txt.
"""

import re
from pathlib import Path

import pytest
from msgspec import inspect

from segue.backends.installed.discovery import InstalledAgentInfo
from segue.checkpoints.changes import FileChange
from segue.checkpoints.database import TurnRecord
from segue.checkpoints.file_state import SnapshotEntry
from segue.commands.reports.doctor import DiagnosticReport
from segue.commands.reports.models import ServerModelList
from segue.commands.reports.tools import ToolAvailability
from segue.commands.reports.traces import TraceReport
from segue.config.settings import Settings
from segue.context.skills import Skill
from segue.core import entries, events
from segue.core.traces import RequestTrace
from segue.evals.coding_tasks import _TaskConfig
from segue.evals.suite import EvalOutcome
from segue.permissions.approvals import _ApprovalFile
from segue.tools.custom.declaration_parser import _ToolListConfig, _YamlToolConfig
from segue.tools.custom.declarations import McpServerConfig

ROOT_TYPES = {
    "entry": entries.Entry,
    "event": events.Event,
    "trace": RequestTrace,
    "config": Settings,
    "approvals": _ApprovalFile,
    "checkpoint_turn": TurnRecord,
    "checkpoint_change": FileChange,
    "checkpoint_entry": SnapshotEntry,
    "tool_yaml": _YamlToolConfig,
    "tool_list_yaml": _ToolListConfig,
    "mcp_json": McpServerConfig,
    "task_toml": _TaskConfig,
    "agents_json": InstalledAgentInfo,
    "doctor_json": DiagnosticReport,
    "models_json": ServerModelList,
    "tools_json": ToolAvailability,
    "trace_json": TraceReport,
    "skills_json": Skill,
    "eval_json": EvalOutcome,
}


def describe_encoding(path, node, visited_types):
    """Yield a line prefixed with `path` for each struct and literal type under `node`, without
    class names. Structs in `visited_types` are skipped.
    """
    match node:
        case inspect.StructType(cls=cls, tag=tag, fields=fields) if cls not in visited_types:
            visited_types.add(cls)
            # `Settings.credentials` is set by the loader and is never encoded.
            fields = [field for field in fields if (cls, field.name) != (Settings, "credentials")]
            path = f"{path}<{tag}>" if tag else path
            # An array encodes no field names, so only its field types show a change of order.
            members = [
                describe_type(field.type) if node.array_like else field.encode_name
                for field in fields
            ]
            yield f"{path}: {'array of ' if node.array_like else ''}{' '.join(members)}"
            for index, field in enumerate(fields):
                name = index if node.array_like else field.encode_name
                yield from describe_encoding(f"{path}.{name}", field.type, visited_types)
        case inspect.LiteralType(values):
            yield f"{path}: one of {sorted(values)}"
        case inspect.UnionType(types) | inspect.TupleType(types):
            for member in types:
                yield from describe_encoding(path, member, visited_types)
        case inspect.CollectionType(item_type=child) | inspect.DictType(value_type=child):
            yield from describe_encoding(path, child, visited_types)


def describe_type(node):
    if isinstance(node, inspect.UnionType):
        return "|".join(map(describe_type, node.types))
    return type(node).__name__.removesuffix("Type").lower()


@pytest.mark.parametrize("name", ROOT_TYPES)
def test_encoding_matches_pinned_format(name):
    pinned_lines = Path(__file__).with_name("encodings.txt").read_text().splitlines()
    expected = [line for line in pinned_lines if re.match(rf"{name}\b", line)]

    assert list(describe_encoding(name, inspect.type_info(ROOT_TYPES[name]), set())) == expected
