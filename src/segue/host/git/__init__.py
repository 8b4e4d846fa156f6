"""Access to git repositories: configuration, objects, status and worktrees."""
