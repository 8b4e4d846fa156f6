"""Paths that the model cannot access by default: credentials, and settings that execute code.

The permission gate, the search tools and the sandbox share these tables. Comparisons ignore case,
because some file systems do.
"""

import os
import re
from functools import cache, lru_cache

from segue.host.paths import is_within

# Globs for the lower-case file name, in any directory. Each may start or end with one `*`.
CREDENTIAL_NAMES = (
    ".env", ".env.*", "*.env", ".envrc", ".netrc", ".pgpass", ".pypirc", ".git-credentials",
    ".vault-token", ".credentials.json", "application_default_credentials.json",
    "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "id_ecdsa_sk", "id_ed25519_sk",
    "*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.kdbx", "*.tfstate",
    "segue.db", "segue.db-*",  # A session store in a project directory.
)  # fmt: skip
NON_CREDENTIAL_NAMES = ("*.example", "*.sample", "*.template", "*.dist", "cacert.pem")
# Usually contains only settings, so it is a credential only if it has a literal token.
NPMRC = ".npmrc"
_NPM_TOKEN = r"(?im)^[^=\n]*_(auth|authToken|password)[ \t]*=[ \t\"']*+(?!\$\{)\S"

# Relative to the user's home directory.
CREDENTIAL_PATHS = (
    ".ssh", ".gnupg", ".password-store", ".local/share/keyrings", "Library/Keychains",
    ".aws", ".azure", ".oci", ".kube", ".docker", ".config/gcloud", ".config/doctl",
    ".config/rclone", ".config/sops", ".config/op", ".terraform.d/credentials.tfrc.json",
    ".s3cfg", ".vault-token", ".netrc", ".pgpass", ".my.cnf",
    ".git-credentials", ".config/git/credentials", ".config/gh", ".config/glab-cli",
    ".npmrc", ".pypirc", ".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials",
    ".cache/huggingface/token", ".cache/huggingface/stored_tokens",
    ".claude", ".claude.json", ".codex", ".gemini", ".qwen", ".pi/agent/auth.json",
    ".local/share/opencode/auth.json", ".config/github-copilot", ".segue",
    ".bash_history", ".zsh_history",
    ".mozilla", ".config/google-chrome", ".config/chromium",
)  # fmt: skip
# Additional resolved paths, one per line. An eval lists its solutions and the real SEGUE_HOME.
HIDDEN_PATHS_VARIABLE = "SEGUE_EVAL_HIDDEN"

# Relative to a git directory. `commondir` redirects git to another directory's settings.
GIT_SETTINGS = ("hooks", "config", "config.worktree", "info/attributes", "commondir")
# Relative to a project root. Their content can execute code later, outside the sandbox.
_AGENT_SETTINGS = (".segue", ".agents/tools", ".mcp.json")
PROTECTED_PROJECT_PATHS = (*(f".git/{name}" for name in GIT_SETTINGS), *_AGENT_SETTINGS)
# Relative to the home directory, for when it is the workspace or a granted path.
PROTECTED_HOME_PATHS = (
    ".gitconfig", ".config/git", ".profile", ".bashrc", ".bash_profile", ".bash_login",
    ".bash_logout", ".bash_aliases", ".bashrc.d", ".zshrc", ".zshenv", ".zprofile", ".zlogin",
    ".zlogout", ".config/fish", ".tmux.conf", ".vimrc", "bin", ".local/bin",
    ".xinitrc", ".xprofile", ".xsession", ".xsessionrc", ".pam_environment",
    ".config/autostart", ".config/environment.d", ".config/systemd", ".local/share/systemd",
    ".local/share/applications", ".local/share/dbus-1", "Library/LaunchAgents",
)  # fmt: skip

_PSEUDO_DEVICES = r"/dev/(null|zero|full|u?random|std(in|out|err)|tty|(fd|shm|pts|tcp|udp)(/.*)?)"


def list_credential_paths(home_directory: str) -> list[str]:
    user_home = os.path.realpath(os.path.expanduser("~"))
    extra_paths = filter(None, os.environ.get(HIDDEN_PATHS_VARIABLE, "").split("\n"))
    return [
        home_directory,
        *extra_paths,
        *(_resolve_path(user_home, entry) for entry in CREDENTIAL_PATHS),
    ]


def is_credential_name(name: str) -> bool:
    name = name.lower()
    return _matches_glob(name, CREDENTIAL_NAMES) and not _matches_glob(name, NON_CREDENTIAL_NAMES)


def is_credential_file(path: str) -> bool:
    name = path.rpartition("/")[2]
    if name.lower() == NPMRC:
        return bool(re.search(_NPM_TOKEN, _read_file_head(path)))
    return is_credential_name(name)


def is_credential(path: str, credential_paths: list[str]) -> bool:
    return is_credential_file(path) or _is_within_any(path, credential_paths)


def list_trust_gated_paths(project_root: str) -> list[str]:
    """Return the protected paths of `project_root` whose new files require the user's trust."""
    if project_root == os.path.realpath(os.path.expanduser("~")):
        return []  # The user's global settings are not subject to the trust check.
    return [os.path.join(project_root, entry) for entry in _AGENT_SETTINGS]


def list_protected_paths(project_root: str) -> list[str]:
    """Return the resolved protected paths of `project_root`, including those that do not exist.

    Follows symbolic links, a `.git` file and `core.hooksPath`, and includes submodules. Nested
    repositories that are not submodules are omitted.
    """
    user_home = os.path.realpath(os.path.expanduser("~"))
    paths = [_resolve_path(user_home, entry) for entry in PROTECTED_HOME_PATHS]
    paths += [_resolve_path(project_root, entry) for entry in _AGENT_SETTINGS]
    work_trees = [project_root]
    for work_tree in work_trees:
        paths += _list_git_config_paths(work_tree)
        submodules = {
            _resolve_path(work_tree, path)
            for path in _read_config_values(f"{work_tree}/.gitmodules", "path")
        }
        work_trees += sorted(
            path for path in submodules if is_within(path, work_tree) and path not in work_trees
        )
    return list(dict.fromkeys(paths))


def is_protected(path: str, directory: str, project_root: str) -> bool:
    """Return whether `path` is protected.

    In addition to `list_protected_paths`, this covers every `.git` directory and the agent
    settings at any depth.
    """
    relative_path = path.removeprefix(directory) if is_within(path, directory) else path
    names = (".git", *_AGENT_SETTINGS)
    if any(f"/{name}/" in f"{relative_path.lower()}/" for name in names):
        return True
    return _is_within_any(path, list_protected_paths(project_root))


def is_device(path: str) -> bool:
    return path.startswith("/dev/") and not re.fullmatch(_PSEUDO_DEVICES, path)


def _list_git_config_paths(work_tree: str) -> list[str]:
    git_directory = _resolve_path(work_tree, ".git")
    paths = []
    if gitdir_path := _read_file_head(git_directory).removeprefix("gitdir:").strip():
        paths.append(git_directory)
        git_directory = _resolve_path(work_tree, gitdir_path)
    common_directory = _resolve_path(
        git_directory, _read_file_head(f"{git_directory}/commondir").strip()
    )
    for directory in dict.fromkeys((git_directory, common_directory)):
        paths += [_resolve_path(directory, name) for name in GIT_SETTINGS]
        config_path = f"{directory}/config"
        # husky sets `.husky/_`, whose scripts call the hooks in the parent directory.
        hook_directories = (
            path.rstrip("/").removesuffix("/_")
            for path in _read_config_values(config_path, "hookspath")
        )
        paths += [_resolve_path(work_tree, path or os.sep) for path in hook_directories]
        include_paths = _read_config_values(config_path, "path")
        paths += [_resolve_path(directory, path) for path in include_paths]
    # `hooksPath = /dev/null` disables hooks.
    return [entry for entry in paths if entry != os.devnull and not is_within(work_tree, entry)]


def _read_config_values(config_path: str, key: str) -> list[str]:
    text = _read_file_head(config_path)
    values = re.findall(rf'(?im)^[ \t]*{key}[ \t]*=[ \t]*"?([^"#;\n]+)', text) if text else []
    return [os.path.expanduser(value.strip()) for value in values]


def _read_file_head(path: str) -> str:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return ""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        return file.read(2**18).replace("\0", "")


def _resolve_path(directory: str, path: str) -> str:
    """Resolve `path` against the already resolved `directory`.

    Most paths do not exist, in which case the slower `realpath` is skipped.
    """
    first_component = path.partition("/")[0]
    if (
        first_component in ("", ".", "..")
        or ".." in path
        or os.path.lexists(f"{directory}/{first_component}")
    ):
        return os.path.realpath(os.path.join(directory, path))
    return os.path.normpath(os.path.join(directory, path))


def _is_within_any(path: str, paths: list[str]) -> bool:
    return f"{path.lower()}/".startswith(_build_prefixes(tuple(paths)))


@lru_cache(maxsize=16)
def _build_prefixes(paths: tuple[str, ...]) -> tuple[str, ...]:
    """Return `paths` in lower case, each with a trailing slash."""
    return tuple(f"{path.lower().rstrip('/')}/" for path in paths)


def _matches_glob(name: str, globs: tuple[str, ...]) -> bool:
    """Return whether `name` matches one of `globs`, without the cost of compiling a pattern."""
    prefixes, suffixes = _extract_affixes(globs)
    return name in globs or name.startswith(prefixes) or name.endswith(suffixes)


@cache
def _extract_affixes(globs: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return `(prefixes, suffixes)` for the `globs` of the forms `prefix*` and `*suffix`."""
    prefixes = tuple(glob[:-1] for glob in globs if glob.endswith("*"))
    return prefixes, tuple(glob[1:] for glob in globs if glob.startswith("*"))
