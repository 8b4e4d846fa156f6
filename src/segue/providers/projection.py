"""Projection of the session log to the history that one target accepts. No I/O and no clock.

Each entry's projection depends only on earlier entries, so request N is a prefix of request N+1.
A running digest of the result shows whether a reply's reasoning still has its original prefix.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from segue.core.entries import (
    CompactionEntry,
    ContextEntry,
    DamagedEntry,
    Entry,
    MessageEntry,
    SetupEntry,
    StaleReasoningEntry,
    find_latest_entry,
)
from segue.core.handoff import Grade
from segue.core.messages import (
    ImagePart,
    Part,
    ReasoningPart,
    ServerBlock,
    TextPart,
    ToolCall,
    ToolResult,
    create_error_result,
)
from segue.providers.identifiers import CallIdAllocator, sanitize_tool_name
from segue.providers.images import ImageBudget, collect_images
from segue.providers.request_view import (
    HistoryConstraints,
    MessageRole,
    ProjectedMessage,
    RequestView,
)
from segue.providers.targets import Target
from segue.providers.tokens import IMAGE_TOKENS, estimate_tokens, estimate_tokens_conservatively
from segue.providers.tool_selection import select_tools

OUTCOME_UNKNOWN = (
    "Interrupted: no result was recorded for this call, so its outcome is unknown. "
    "Check its effects before you repeat it."
)
_DAMAGE_NOTE = ContextEntry(
    "damaged record", "One stored entry is unreadable and is left out here."
)


class ItemCategory(msgspec.Struct, frozen=True):
    """A kind of projected item, counted for the handoff report."""

    subject: str
    grade: Grade
    detail: str = ""
    is_omitted: bool = False  # `detail` then follows the verb "stay", which the report inflects


class Projection:
    """The history of `entries` in the form that `target` accepts, extended entry by entry."""

    def __init__(
        self, entries: Sequence[Entry], target: Target, constraints: HistoryConstraints
    ) -> None:
        self.item_counts: Counter[ItemCategory] = Counter()
        self._target, self._constraints = target, constraints
        setup = find_latest_entry(entries, SetupEntry) or SetupEntry("")
        self._setup = replace(setup, tools=select_tools(setup.tools, target.model))
        self._messages: list[ProjectedMessage] = []
        self._id_allocator = CallIdAllocator(constraints.call_id_pattern)
        self._image_budget = ImageBudget(entries, target.supports_images, constraints.image_types)
        # (stored, projected) pairs without results
        self._pending_calls: list[tuple[ToolCall, ToolCall]] = []
        self._pending_counts: Counter[str] = Counter()  # missing results, by stored call id
        self._results: list[ToolResult] = []
        self._deferred_context: list[Part] = []  # context deferred until those results are added
        self._is_paused = False
        self._estimate_tokens = (
            estimate_tokens_conservatively if target.server.ollama_api else estimate_tokens
        )
        encoded_setup = msgspec.json.encode([self._setup.system, self._setup.tools])
        self._digest = hashlib.sha256(encoded_setup)
        self.setup_tokens = self._token_count = self._estimate_tokens(encoded_setup)

        first_replayable_index = self._find_first_replayable_index(entries)
        for index, entry in enumerate(entries):
            self._add_entry(entry, is_replayable=index >= first_replayable_index)

    def try_append_entry(self, entry: Entry) -> bool:
        """Project a new `entry`. Return False if the whole log must be projected again instead."""
        if isinstance(entry, SetupEntry | StaleReasoningEntry):
            return False
        if isinstance(entry, MessageEntry):
            is_retention_boundary = (
                entry.role == "user" and self._target.retention == "completed_turns"
            )
            if is_retention_boundary or not self._image_budget.reserve_images(entry):
                return False
        self._add_entry(entry, is_replayable=self._target.retention != "none")
        return True

    @property
    def token_count(self) -> int:
        """The provider's last reported token count, plus an estimate for later entries."""
        return self._token_count

    def build_view(self) -> RequestView:
        self._ensure_trailing_input()
        return RequestView(
            system=self._setup.system,
            tools=self._setup.tools,
            messages=self._messages,
            digest=self._digest.hexdigest()[:16],
        )

    def _find_first_replayable_index(self, entries: Sequence[Entry]) -> int:
        """Return the index in `entries` before which reasoning is omitted, even for its issuer."""
        target = self._target
        for index in range(len(entries), 0, -1):
            match entries[index - 1]:
                case _ if target.retention == "none":
                    return index
                case StaleReasoningEntry(server) if server == target.origin.server:
                    return index
                case MessageEntry("user") if target.retention == "completed_turns":
                    return index
        return 0

    def _add_entry(self, entry: Entry, *, is_replayable: bool) -> None:
        match entry:
            case ContextEntry(topic, text) if self._pending_calls:
                self._deferred_context.append(_wrap_context(topic, text))
            case ContextEntry(topic, text):
                self._add_input([_wrap_context(topic, text)])
            case CompactionEntry():
                self._record_item("summary", "exact", "stands for the compacted messages")
                self._add_input(
                    [_wrap_context("summary", entry.summary), *self._project_content(entry.request)]
                )
            case MessageEntry("user"):
                self._record_item("message", "exact")
                self._add_input(self._project_content(entry.parts) or [TextPart("(empty)")])
            case MessageEntry("tool"):
                self._add_results(part for part in entry.parts if isinstance(part, ToolResult))
            case MessageEntry("assistant"):
                self._add_reply(entry, is_replayable)
            case DamagedEntry():
                self._record_item("damaged record", "degraded", "replaced by a note")
                self._add_entry(_DAMAGE_NOTE, is_replayable=is_replayable)

    def _add_input(self, parts: Sequence[Part]) -> None:
        self._flush_pending_calls()
        if self._constraints.requires_reply_after_results and self._last_role == "tool":
            self._record_item(
                "filler message", "compensated", "put between tool results and user text"
            )
            self._append_message("assistant", [TextPart("Noted.")])
        self._append_message("user", parts)

    def _add_results(self, results: Iterable[ToolResult]) -> None:
        for result in results:
            self._results.append(result)
            self._pending_counts[result.call_id] -= 1
            if self._pending_counts[result.call_id] <= 0:
                del self._pending_counts[result.call_id]
        if not self._pending_counts:
            self._flush_pending_calls()

    def _add_reply(self, reply: MessageEntry, is_replayable: bool) -> None:
        self._ensure_trailing_input()
        has_same_prefix = reply.prefix == self._digest.hexdigest()[:16]
        omission_reason = self._get_omission_reason(reply, has_same_prefix and is_replayable)
        parts = [
            projected_part
            for part in reply.parts
            if (projected_part := self._project_reply_part(part, reply, omission_reason))
        ]
        if not any(isinstance(part, TextPart | ToolCall | ServerBlock) for part in parts):
            return
        self._record_item("message", "exact")
        if (
            self._pending_calls
            and self._constraints.unsigned_call_compensation
            and not any(map(_is_signed, parts))
        ):
            self._record_item(
                "unsigned tool step", "compensated", self._constraints.unsigned_call_compensation
            )
        self._append_message("assistant", parts)
        self._is_paused = reply.stop == "pause" and not omission_reason

        # With server-side tools, usage sums several internal requests and overstates the context.
        is_usage_valid = has_same_prefix and not any(
            isinstance(part, ServerBlock) for part in reply.parts
        )
        if is_usage_valid and reply.origin == self._target.origin and reply.usage:
            reported_tokens = reply.usage.input_tokens + reply.usage.output_tokens
            self._token_count = reported_tokens if reply.usage.input_tokens else self._token_count

    def _get_omission_reason(self, reply: MessageEntry, is_valid: bool) -> str:
        """Return the detail for omitting the opaque data of `reply`, or an empty string."""
        origin, target_origin = reply.origin, self._target.origin
        if origin is None:
            return "behind"
        if (origin.server, origin.protocol, origin.endpoint) != (
            target_origin.server,
            target_origin.protocol,
            target_origin.endpoint,
        ):
            return f"with {origin.server}"
        if (
            origin.model != target_origin.model
            and not self._constraints.supports_cross_model_reasoning
        ):
            return f"with {origin}"
        if reply.stop not in ("end", "tool_calls", "pause"):
            return "out: the reply was cut short"
        return "" if is_valid else "out: outdated or not retained"

    def _project_reply_part(
        self, part: Part, reply: MessageEntry, omission_reason: str
    ) -> Part | None:
        if isinstance(part, ReasoningPart):
            if part.opaque is None or not self._constraints.supports_reasoning_replay:
                omission_reason = omission_reason or "out: the server takes none back"
            return self._project_opaque_part(part, "reasoning block", omission_reason)
        if isinstance(part, ServerBlock):
            return self._project_opaque_part(part, "server-side block", omission_reason)
        if not isinstance(part, TextPart | ToolCall):
            return None
        if omission_reason and part.opaque:
            for key, subject in (("thoughtSignature", "signature"), ("citations", "citation list")):
                if key in part.opaque:
                    self._record_omission(subject, omission_reason)
            part = replace(part, opaque=None)
        if isinstance(part, TextPart):
            return part if part.text.strip() or _is_signed(part) else None
        return self._project_call(part, reply)

    def _project_opaque_part(self, part: Part, subject: str, omission_reason: str) -> Part | None:
        if omission_reason:
            self._record_omission(subject, omission_reason)
            return None
        self._record_item(subject, "exact")
        return part

    def _project_call(self, call: ToolCall, reply: MessageEntry) -> ToolCall:
        projected_call = replace(
            call, id=self._id_allocator.allocate_id(call.id), name=sanitize_tool_name(call.name)
        )
        if projected_call.name != call.name:  # a signature would not cover the new name
            projected_call = replace(projected_call, opaque=None)
        self._pending_calls.append((call, projected_call))
        self._pending_counts[call.id] += 1
        if reply.origin and reply.origin.protocol == self._target.origin.protocol:
            self._record_item("tool call", "exact")
        else:
            self._record_item("tool call", "restructured", "put in the target's format")
        if projected_call.id != call.id:
            self._record_item("call id", "restructured", "rewritten to the target's rules")
        return projected_call

    def _flush_pending_calls(self) -> None:
        """Append exactly one result for each pending call, synthesizing any that is missing."""
        if not (self._pending_calls or self._results):
            return
        results_by_call_id: dict[str, list[ToolResult]] = {}
        for result in self._results:
            results_by_call_id.setdefault(result.call_id, []).append(result)
        results: list[Part] = []
        trailing_parts: list[Part] = []
        for call, projected_call in self._pending_calls:
            if results_by_call_id.get(call.id):
                result = results_by_call_id[call.id].pop(0)
            else:
                result = create_error_result(call, OUTCOME_UNKNOWN)
                self._record_item("interrupted call", "compensated", "given a result that says so")
            content = self._project_content(result.content)
            images = [part for part in content if isinstance(part, ImagePart)]
            if images and not self._constraints.allows_images_in_results:
                content = [
                    *(p for p in content if isinstance(p, TextPart)),
                    TextPart("[Image follows.]"),
                ]
                trailing_parts += [TextPart(f"[Image from {projected_call.name}:]"), *images]
                self._record_item(
                    "tool result", "restructured", "its images follow in a user message"
                )
            content = content or [TextPart("(no output)")]
            results.append(
                ToolResult(projected_call.id, projected_call.name, tuple(content), result.is_error)
            )
        for _ in range(sum(map(len, results_by_call_id.values()))):
            self._record_omission("result without a call", "out")
        trailing_parts += self._deferred_context
        self._pending_calls, self._results, self._deferred_context = [], [], []
        self._pending_counts.clear()
        if results:
            self._append_message("tool", results)
        if trailing_parts:
            self._add_input(trailing_parts)

    def _project_content(self, parts: Iterable[Part]) -> list[TextPart | ImagePart]:
        content: list[TextPart | ImagePart] = []
        for part in parts:
            if isinstance(part, TextPart) and part.text.strip():
                content.append(TextPart(part.text))
            elif isinstance(part, ImagePart):
                projected_part, grade, detail = self._image_budget.project_image(part)
                self._record_item("image", grade, detail)
                content.append(projected_part)
        return content

    def _ensure_trailing_input(self) -> None:
        """Append a filler user message if the history ends without input, unless `_is_paused`."""
        self._flush_pending_calls()
        if self._last_role in (None, "assistant") and not self._is_paused:
            self._append_message("user", [TextPart("Continue.")])

    def _append_message(self, role: MessageRole, parts: Sequence[Part]) -> None:
        encoded_message = msgspec.json.encode([role, parts])
        self._digest.update(encoded_message)
        if images := collect_images(parts):
            for image in images:
                encoded_message = encoded_message.replace(image.data.encode(), b"", 1)
            self._token_count += IMAGE_TOKENS * len(images)
        self._token_count += self._estimate_tokens(encoded_message)
        if role == "user" == self._last_role and self._constraints.requires_alternating_roles:
            parts = [*self._messages.pop().parts, *parts]
        self._messages.append(ProjectedMessage(role, tuple(parts)))
        self._is_paused = False

    @property
    def _last_role(self) -> MessageRole | None:
        return self._messages[-1].role if self._messages else None

    def _record_item(self, subject: str, grade: Grade, detail: str = "") -> None:
        self.item_counts[ItemCategory(subject, grade, detail)] += 1

    def _record_omission(self, subject: str, detail: str) -> None:
        self.item_counts[ItemCategory(subject, "degraded", detail, is_omitted=True)] += 1


def _wrap_context(topic: str, text: str) -> TextPart:
    """Wrap `text` in a `<segue>` element for `topic`, escaping any such tags inside `text`."""
    text = re.sub(r"(?i)<(?=/?segue\b)", "&lt;", text)
    topic = re.sub(r'[<>"\n]', "_", topic)
    return TextPart(f'<segue topic="{topic}">\n{text}\n</segue>')


def _is_signed(part: Part) -> bool:
    if isinstance(part, TextPart | ToolCall):
        return "thoughtSignature" in (part.opaque or ())
    return isinstance(part, ReasoningPart)
