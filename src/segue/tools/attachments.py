"""Access checks for the files and command output that the user attaches to a prompt."""

from segue.permissions.attachment_policy import AttachmentPolicy
from segue.tools.context import ToolContext


def create_attachment_policy(context: ToolContext) -> AttachmentPolicy:
    return AttachmentPolicy(context.workspace, context.permission_rules, context.scratch_directory)


def authorize_and_record_attachment(context: ToolContext, path: str) -> None:
    """Record the attached file `path` as read, which allows the model to overwrite it.

    Raises `UsageError` instead if the file must not be sent to the model.
    """
    create_attachment_policy(context).check_attachment(path)
    context.file_versions.record_attachment(path)
