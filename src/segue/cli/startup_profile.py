"""Import-time profile up to the first request, enabled by `SEGUE_PROFILE_STARTUP=1`."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any

_MAX_REPORT_ROWS = 14


class StartupProfiler(logging.Handler):
    """Times each import after `start`, and prints a report when the first request is logged."""

    def __init__(self, start_ns: int) -> None:
        super().__init__()
        self._last_sample_ns = start_ns
        self._elapsed_ns_by_label: Counter[str] = Counter()
        self._label_stack = ["logging, and work other than importing"]

    def start_profiling(self) -> None:
        sys.meta_path.insert(0, self)
        logger = logging.getLogger("segue.http")
        logger.addHandler(self)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        other_finders = (finder for finder in sys.meta_path if finder is not self)
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in other_finders)), None
        )
        # Skip built-in modules: they share one loader, and their import time is negligible.
        if spec and spec.loader and spec.has_location:
            loader: Any = spec.loader
            package = ".".join(name.split(".")[: 2 if name.startswith("segue.") else 1])
            for method_name in ("create_module", "exec_module"):
                setattr(
                    loader,
                    method_name,
                    self._wrap_with_timer(getattr(loader, method_name), f"import {package}"),
                )
        return spec

    def emit(self, record: logging.LogRecord) -> None:
        self._record_elapsed_time()
        sys.meta_path.remove(self)
        logger = logging.getLogger("segue.http")
        logger.removeHandler(self)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True
        rows = self._elapsed_ns_by_label.most_common(_MAX_REPORT_ROWS)
        rows.append(
            (
                "other imports",
                self._elapsed_ns_by_label.total() - sum(elapsed_ns for _, elapsed_ns in rows),
            )
        )
        rows.append(
            (
                "total, from segue's first line to its first request",
                self._elapsed_ns_by_label.total(),
            )
        )
        for label, elapsed_ns in rows:
            print(f"{elapsed_ns / 1e6:7.1f} ms  {label}", file=sys.stderr)

    def _wrap_with_timer(self, function: Any, label: str) -> Any:
        def call_with_timer(argument: object) -> object:
            self._record_elapsed_time()
            self._label_stack.append(label)
            try:
                return function(argument)
            finally:
                self._record_elapsed_time()
                self._label_stack.pop()

        return call_with_timer

    def _record_elapsed_time(self) -> None:
        now = time.perf_counter_ns()
        self._elapsed_ns_by_label[self._label_stack[-1]] += now - self._last_sample_ns
        self._last_sample_ns = now
