"""Writes docs/reference/ from the code. Run it with .venv/bin/python; a test checks the result."""

import json
import sys
from pathlib import Path

import click
from msgspec import inspect

from segue.cli import options
from segue.cli.ask import ask
from segue.cli.man_page import iter_contexts
from segue.cli.root import root_group
from segue.config.settings import Settings

NOTE = "Generated from the code by `scripts/reference.py`."
WITHOUT_FLAG = {
    "target": "What `--on` would name.",
    "interface": "What a bare `segue` opens.",
}
TYPE_NAMES = {
    inspect.StrType: "string",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.BoolType: "boolean",
    inspect.StructType: "table",
}


def format_table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(
        f"| {' | '.join(cell.replace('|', r'&#124;') for cell in row)} |" for row in lines
    )


def format_option_table(context, excluded=()):
    records = (
        p.get_help_record(context) for p in context.command.params if isinstance(p, click.Option)
    )
    rows = [
        [f"`{names}`", text]
        for names, text in filter(None, records)
        if (names, text) not in excluded
    ]
    return format_table(["Option", "Meaning"], rows) if rows else ""


def get_help_records(decorator):
    context = click.Context(click.command("shared")(decorator(lambda: None)))
    return context, {p.get_help_record(context) for p in context.command.params}


def render_cli_page():
    (agent, for_agents), (_, for_all) = (
        get_help_records(options.agent),
        get_help_records(options.diagnostics),
    )
    parts = [
        "# Command line",
        f"{NOTE} With no subcommand, `segue` opens the chat. Every subcommand takes `-h`.",
    ]
    for context in iter_contexts(click.Context(root_group, info_name="segue")):
        records = {p.get_help_record(context) for p in context.command.params}
        runs_agent = for_agents <= records
        usage = " ".join([context.command_path, *context.command.collect_usage_pieces(context)])
        parts += [
            f"## {context.command_path}",
            f"`{usage}`",
            "\n".join(line.strip() for line in context.command.help.strip().splitlines()),
            format_option_table(context, for_agents if runs_agent else for_all),
            "It also takes the [options of a run](#options-of-a-run)." if runs_agent else "",
        ]
    return [*parts, "## Options of a run", format_option_table(agent)]


def format_type(node):
    match node:
        case inspect.LiteralType(values):
            return ", ".join(f"`{json.dumps(value)}`" for value in values)
        case inspect.UnionType(types):
            return " or ".join(format_type(t) for t in types if not isinstance(t, inspect.NoneType))
        case inspect.VarTupleType(item):
            return f"list of {format_type(item)}"
        case inspect.DictType(_, value):
            return f"table of {format_type(value)}"
    return TYPE_NAMES[type(node)]


def format_default(field):
    if field.required:
        return "required"
    return (
        f"`{json.dumps(field.default)}`"
        if isinstance(field.default, str | int | float | tuple)
        else ""
    )


def iterate_sections(path, node):
    match node:
        case inspect.DictType(_, inspect.StructType() as row):
            yield from iterate_sections(f"{path}.NAME", row)
        case inspect.VarTupleType(inspect.StructType() as row):
            yield from iterate_sections(path, row)
        case inspect.StructType(fields=fields):
            if path:
                yield path, fields
            for field in fields:
                yield from iterate_sections(f"{path}.{field.name}".lstrip("."), field.type)


def render_config_page():
    meanings = WITHOUT_FLAG | {p.name: getattr(p, "help", "") for p in ask.params}
    parts = ["# Configuration keys", f"{NOTE} [Configuration](../configuration.md) explains them."]
    for path, fields in iterate_sections("", inspect.type_info(Settings)):
        head, rows = (
            ["Key", "Type", "Default"],
            [[f"`{f.name}`", format_type(f.type), format_default(f)] for f in fields],
        )
        if path == "defaults":
            head.append("Meaning")
            rows = [[*row, meanings[field.name]] for row, field in zip(rows, fields, strict=True)]
        parts += [f"## {path}", format_table(head, rows)]
    return parts


directory = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs" / "reference"
for name, parts in (("cli.md", render_cli_page()), ("config.md", render_config_page())):
    (directory / name).write_text("\n\n".join(filter(None, parts)) + "\n")
