import pytest
from click.testing import CliRunner

from segue.cli.permit import check_permission
from segue.host.secrets import MASK
from segue.testing import Call, Reply
from support.shell import sandbox_kind, with_sandboxes

__all__ = ["sandbox_kind"]


@pytest.mark.parametrize(
    ("arguments", "expected_verdict"),
    [
        (["--", "ls", "-l"], "run: in the read-only sandbox"),
        (["--", "ls; touch made"], "ask: it runs a command"),
        (["--yes", "--", "touch", "made"], "run: in the sandbox"),
        (["--yes", "--no-sandbox", "--", "touch", "made"], "run: unconfined"),
        (
            ["--yes", "--", "git", "push"],
            "refuse: the user's deny rule `bash(git push)` forbids this call.",
        ),
    ],
)
def test_permit_prints_verdict_without_running_command(
    workspace, configure, arguments, expected_verdict
):
    configure('[permissions]\ndeny = ["bash(git push)"]')
    result = CliRunner().invoke(check_permission, ["--project", str(workspace), *arguments])
    assert result.output == f"{expected_verdict}\n"
    assert list(workspace.iterdir()) == []


@pytest.mark.slow
def test_unknown_sandbox_fails_before_first_request(fake, segue):
    result = segue("ask", "Go", env={"SEGUE_SANDBOX": "bwrap"}, status=2)
    assert "bubblewrap" in result.stderr
    assert fake.requests == []


@pytest.mark.slow
@with_sandboxes("bubblewrap")
def test_secret_variables_are_withheld_unless_passed_and_always_masked(
    fake, segue, workspace, sandbox_kind
):
    (workspace / ".segue").mkdir()
    (workspace / ".segue/config.toml").write_text('[defaults]\npass_env = ["*"]')  # not trusted
    echo_reply = Reply(calls=[Call("bash", {"command": "echo a=$A_TOKEN. b=$B_TOKEN."})])
    fake.script(echo_reply, Reply("Done."), echo_reply, Reply("Done."))
    env = {"A_TOKEN": "dummy-a-0123456789", "B_TOKEN": "dummy-b-0123456789"}

    segue("ask", "Go", env=env)
    segue("ask", "Go", "--pass-env", "B_TOKEN", env=env)

    assert "a=. b=." in fake.requests[1].results[-1]
    assert f"a=. b={MASK}." in fake.requests[3].results[-1]
