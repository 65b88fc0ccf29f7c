"""Runs in the sandbox, on Python 3.6 or later: ripgrep's common options on grep, where it is not installed.

Models reach for `rg` first, and would spend a turn on finding that it is missing.
"""

import argparse
import os
import signal
import stat
import sys
from fnmatch import fnmatchcase
from subprocess import DEVNULL, PIPE, run

TYPES = {
    "python": "py pyi",
    "py": "py pyi",
    "c": "c h",
    "cpp": "cc cpp cxx h hpp",
    "rust": "rs",
    "js": "js jsx mjs",
    "ts": "ts tsx",
    "yaml": "yaml yml",
    "markdown": "md",
}
AS_IN_GREP = {
    "-n": "line-number",
    "-i": "ignore-case",
    "-w": "word-regexp",
    "-x": "line-regexp",
    "-c": "count",
    "-l": "files-with-matches",
    "-v": "invert-match",
    "-o": "only-matching",
    "-q": "quiet",
    "-a": "text",
    "-H": "with-filename",
}
WITH_A_NUMBER = {"-A": "after-context", "-B": "before-context", "-C": "context", "-m": "max-count"}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("rg", description="A stand-in for ripgrep. For other options, use grep.")
    parser.add_argument("--version", action="version", version="rg, as a stand-in for ripgrep on grep")
    parser.add_argument("words", nargs="*", metavar="PATTERN PATH")
    for short, name in AS_IN_GREP.items():
        parser.add_argument(short, "--" + name, action="append_const", const=short, dest="flags", default=[])
    parser.add_argument("-I", "--no-filename", action="append_const", const="-h", dest="flags")
    for short, name in WITH_A_NUMBER.items():
        parser.add_argument(short, "--" + name, type=(short + "{}").format, action="append", dest="flags")
    for names in ("-e --regexp", "-g --glob", "-t --type", "--color"):
        parser.add_argument(*names.split(), action="append", default=[])
    for names in ("-F --fixed-strings", "-S --smart-case", "--files", "--hidden", "-u --no-ignore"):
        parser.add_argument(*names.split(), action="count", default=0)
    parser.add_argument("-N", "-P", "-s", "--no-heading", "--pcre2", action="store_true", help="no effect")
    options, rest = parser.parse_known_args()  # words may stand between options
    if any(word.startswith("-") for word in rest):
        parser.error("this stand-in for ripgrep lacks " + rest[0] + "; use grep")
    options.words += rest
    if not (options.files or options.regexp or options.words):
        parser.error("give a pattern")
    return options


def files_in(folder: str, options: argparse.Namespace) -> "list[str]":
    names = []
    if not options.no_ignore:
        command = ["git", "-C", folder or ".", "ls-files", "-zco", "--exclude-standard"]
        names = os.fsdecode(run(command, stdout=PIPE, stderr=DEVNULL).stdout).split("\0")[:-1]
    if not names:
        walk = os.walk(folder or ".")
        names = [os.path.relpath(os.path.join(at, x), folder or ".") for at, _, files in walk for x in files]
    if not (options.hidden or options.no_ignore > 1):
        names = [name for name in names if "/." not in "/" + name]
    paths = sorted(os.path.join(folder, name) for name in names)
    return [path for path in paths if os.path.isfile(path) and is_chosen(path, options)]


def is_chosen(path: str, options: argparse.Namespace) -> bool:
    def matches(glob: str) -> bool:
        return fnmatchcase("/" + path, "*/" + glob.replace("**/", "").strip("/"))

    globs = []
    for glob in options.glob:
        start, _, rest = glob.partition("{")
        choices, _, end = rest.partition("}")
        globs += [start + choice + end for choice in choices.split(",")]
    wanted = [glob for glob in globs if glob[0] != "!"]
    endings = tuple("." + ending for name in options.type for ending in TYPES.get(name, name).split())
    if any(matches(glob[1:]) or matches(glob[1:].rstrip("/") + "/*") for glob in globs if glob[0] == "!"):
        return False
    return (not wanted or any(map(matches, wanted))) and (not endings or path.endswith(endings))


def main() -> int:
    options = parse()
    patterns = options.regexp or ([] if options.files else [options.words.pop(0)])
    is_piped = not (options.words or options.files) and stat.S_ISFIFO(os.fstat(0).st_mode)
    paths: list[str] = []
    for word in [] if is_piped else options.words or [""]:
        paths += files_in(word, options) if os.path.isdir(word or ".") else [word]
    if options.files or not (paths or is_piped):
        sys.stdout.write("".join(path + "\n" for path in paths))
        return int(not paths)
    flags = list(options.flags)
    if not is_piped and (len(paths) > 1 or paths != options.words):
        flags.insert(0, "-H")
    if options.smart_case and all(pattern == pattern.lower() for pattern in patterns):
        flags.append("-i")
    flags += ["-F", "-e", "\n".join(patterns)] if options.fixed_strings else ["-P", "-e", "|".join(patterns)]
    statuses = set()
    for start in range(0, len(paths) or 1, 2000):
        done = run(["grep", "-I", *flags, "--", *paths[start : start + 2000]], stdout=PIPE)
        lines = done.stdout.splitlines(True)
        sys.stdout.buffer.writelines(x for x in lines if not ("-c" in flags and x.endswith(b":0\n")))
        statuses.add(done.returncode)
    return 2 if 2 in statuses else min(statuses)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `| head`
    sys.exit(main())
