from support.shell import create_shell, repo, sandbox_kind, shell

__all__ = ["create_shell", "repo", "sandbox_kind", "shell"]
