"""The operations of `SessionController` as serializable messages."""

from msgspec import Struct

from segue.controller.events import UserReply
from segue.controller.session import SessionController
from segue.core.actions import PermissionMode


class _BaseOperation(Struct, frozen=True, tag_field="type"):
    pass


class SubmitOperation(_BaseOperation, frozen=True, tag="submit"):
    line: str


class SteerOperation(_BaseOperation, frozen=True, tag="steer"):
    text: str


class InterruptOperation(_BaseOperation, frozen=True, tag="interrupt"):
    pass


class SetModeOperation(_BaseOperation, frozen=True, tag="set_mode"):
    mode: PermissionMode


class AnswerOperation(_BaseOperation, frozen=True, tag="answer"):
    request_id: str
    reply: UserReply


class SwitchTargetOperation(_BaseOperation, frozen=True, tag="switch_target"):
    target: str


# A slash command or a shell command is a `SubmitOperation`.
Operation = (
    SubmitOperation
    | SteerOperation
    | InterruptOperation
    | SetModeOperation
    | AnswerOperation
    | SwitchTargetOperation
)


async def apply_operation(controller: SessionController, operation: Operation) -> None:
    """Call the method of `controller` that corresponds to `operation`."""
    match operation:
        case SubmitOperation(line):
            controller.submit_line(line)
        case SteerOperation(text):
            controller.submit_steering(text)
        case InterruptOperation():
            controller.interrupt_job()
        case SetModeOperation(mode):
            controller.set_mode(mode)
        case AnswerOperation(request_id, reply):
            controller.answer_request(request_id, reply)
        case SwitchTargetOperation(target):
            await controller.switch_target(target)
