"""Import of Python tools from a bundle's in-memory contents, the version that the user trusted."""

import builtins
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import itertools
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from segue.config.file_bundle import FileBundle
from segue.core.events import Frontend, Notice
from segue.tools.custom.decorator import AnyToolDefinition, ToolDefinition
from segue.tools.custom.exceptions import TOOL_EXCEPTIONS, format_exception
from segue.tools.custom.signatures import FunctionSignature
from segue.tools.custom.stdout_redirect import redirect_import_stdout

_package_counter = itertools.count()


class BundleImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports a bundle's Python files under a unique package name, to avoid name collisions."""

    def __init__(self, bundle: FileBundle) -> None:
        self._bundle, self._package_name = bundle, f"segue_tools_{next(_package_counter)}"
        self._files = {
            self._get_module_name(file): file for file in bundle.files if file.endswith(".py")
        }
        self._subpackages = {name.rpartition(".")[0] for name in self._files}
        for name in list(self._subpackages):
            self._subpackages.update(itertools.accumulate(name.split("."), "{}.{}".format))
        sys.meta_path.insert(0, self)

    def import_tools(self, file: str, frontend: Frontend) -> list[AnyToolDefinition]:
        """Import `file` and return its tool definitions, or show a notice and return []."""
        try:
            with redirect_import_stdout():
                module = importlib.import_module(
                    self._get_module_name(file).removesuffix(".__init__")
                )
            definitions = [
                value for value in vars(module).values() if isinstance(value, ToolDefinition)
            ]
            for definition in definitions:
                # Raises here, where the error is attributed to `file`, if the schema is invalid.
                FunctionSignature(definition.function).create_schema()
        except TOOL_EXCEPTIONS as error:
            frontend.show_event(
                Notice(f"{self._format_error_location(error, file)}: {format_exception(error)}")
            )
            return []
        return definitions

    def close(self) -> None:
        sys.meta_path.remove(self)
        for name in [name for name in sys.modules if name.partition(".")[0] == self._package_name]:
            del sys.modules[name]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._files and name not in self._subpackages:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=name in self._subpackages)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if file := self._files.get(f"{name}.__init__") or self._files.get(name):
            module.__file__ = path = self._bundle.get_path(file)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import_module}
            exec(compile(self._bundle.files[file], path, "exec", dont_inherit=True), vars(module))

    def _import_module(
        self,
        name: str,
        globals: Any = None,  # noqa: A002
        locals: Any = None,  # noqa: A002
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """Import and return the module `name`, with the signature of `__import__`.

        The directory of the importing module and its parents are searched first.
        """
        top_level_name, importer_name = name.partition(".")[0], (globals or {}).get("__name__", "")
        if not level and top_level_name == "cothis":
            raise ImportError(
                f"import `segue` instead of `{name}`, as in `from segue import tool`."
            )
        if (
            not level
            and top_level_name != "segue"
            and top_level_name not in sys.stdlib_module_names
        ):
            package = (globals or {}).get("__package__") or ""
            for depth in range(package.count(".") + 1):
                candidate_name = f"{package.rsplit('.', depth)[0]}.{top_level_name}"
                # A tool file or directory is often named after the library that it imports.
                is_importer_path = f"{importer_name}.".startswith(f"{candidate_name}.")
                if self.find_spec(candidate_name, None) and not (
                    is_importer_path and _is_module_installed(top_level_name)
                ):
                    level = depth + 1
                    break
        return builtins.__import__(name, globals, locals, fromlist, level)

    def _get_module_name(self, file: str) -> str:
        return (
            f"{self._package_name}.{file.removesuffix('.py').replace('.', '%2E').replace('/', '.')}"
        )

    def _format_error_location(self, error: BaseException, file: str) -> str:
        locations = [
            (frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)
        ]
        if isinstance(error, SyntaxError):
            locations.append((error.filename or "", error.lineno))
        paths = set(map(self._bundle.get_path, self._files.values()))
        bundle_locations = [
            (self._bundle.get_path(file), 1),
            *(location for location in locations if location[0] in paths),
        ]
        return "{}:{}".format(*bundle_locations[-1])


def _is_module_installed(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None
