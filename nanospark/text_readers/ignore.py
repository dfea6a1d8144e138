"""Decide which files of a folder are left out: by --exclude, and by .gitignore files as git reads them."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

# A model can repeat a key that it was trained on, and installed packages are not the user's own text.
KEYS = ["*.pem", "*.key", "*.ppk", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"]
SECRETS = [f"{name}.{kind}" for name in ("secrets", "credentials") for kind in ("json", "yaml", "yml", "toml")]
SECRETS += ["*.env", "*.env.*", *KEYS]
PACKAGES = ("node_modules/", "bower_components/", "site-packages/", "dist-packages/", "venv/", "__pycache__/")
CLASSES = {"alpha": "a-zA-Z", "digit": "0-9", "alnum": "a-zA-Z0-9", "upper": "A-Z", "lower": "a-z", "space": r"\s"}
GLOB_PART = re.compile(r"(?<![^/])\*\*+(?:/|$)|\*+|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^]])*\]|\\.|.")

Rule = tuple[re.Pattern[str], str]  # matches an absolute path, and gives a reason to leave it out, or "" to read it


def regex_of(part: str) -> str:
    if part[0] == "*":
        return "(?:.*/)?" if part[-1] == "/" else ".*[^/]" if part == "**" else "[^/]*"
    if part[0] == "[" and len(part) > 1:
        inside = re.sub(r"\[:(\w+):\]", lambda name: CLASSES.get(name[1], ""), part[1:-1])
        return f"(?!/)[{re.sub('^!', '^', inside)}]"
    return {"?": "[^/]", "[": "(?!)", "\\": "(?!)"}.get(part) or re.escape(part[-1])  # a stray [ or \ matches nothing


def rules_of(lines: Iterable[str], folder: Path, reason: str) -> list[Rule]:
    """Translate gitignore patterns. As in git, a pattern matches a file or a folder itself, and not what is inside.

    The pathspec library also matches what is inside, and so misreads `!*/` and `foo/**`.
    """
    rules = []
    for line in (re.sub(r"(?<!\\) +$", "", line) for line in lines if line[:1] != "#"):
        glob = line.removeprefix("!").removesuffix("/")
        glob = glob.removeprefix("/") if "/" in glob else f"**/{glob}"  # with no slash, it matches at any depth
        body = "".join(map(regex_of, GLOB_PART.findall(re.sub(r"(?<=[^/*])\*\*+", "*", glob))))
        with suppress(re.error):  # git too passes over an invalid pattern
            regex = f"{re.escape(str(folder).rstrip('/'))}/{body}(?<!/)/{'?' * (line[-1:] != '/')}"
            rules.append((re.compile(regex, re.DOTALL), reason * (line[:1] != "!")))
    return rules


class Ignored:
    """The last rule that matches a path decides. --exclude overrides both our defaults and the .gitignore files."""

    def __init__(self, root: Path, exclude: Sequence[str], top: Path | None) -> None:
        """The .gitignore files from the folder `top` down apply, or none. Both folders are absolute."""
        self.top, self.in_folder = top, dict[Path, list[Rule]]()
        self.defaults = rules_of(SECRETS, root, "may hold secrets") + rules_of(PACKAGES, root, "installed packages")
        self.asked = rules_of(exclude, root, "--exclude")

    def gitignores(self, folder: Path) -> list[Rule]:
        if self.top and folder not in self.in_folder:
            rules = [] if folder == self.top or (folder / ".git").exists() else self.gitignores(folder.parent)
            for file in filter(Path.is_file, (folder / ".git/info/exclude", folder / ".gitignore")):
                rules = rules + rules_of(file.read_text("utf-8-sig", "replace").split("\n"), folder, "in .gitignore")
            self.in_folder[folder] = rules
        return self.in_folder.get(folder, [])

    def reason(self, path: Path) -> str:
        """Why the absolute `path` is left out, or "". A `!` in a .gitignore does not bring back a secret."""
        name = f"{path}{'/' * path.is_dir()}"
        asked, default, of_git = (
            next((reason for regex, reason in reversed(rules) if regex.fullmatch(name)), None)
            for rules in (self.asked, self.defaults, self.gitignores(path.parent))
        )
        return (default or of_git or "") if asked is None else asked
