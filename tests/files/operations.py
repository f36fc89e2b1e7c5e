"""File operations as data. Run as a program, it plays those on its standard input, and answers each with a line."""

import contextlib
import json
import os
import shutil
import sys


def play(action, path, other, token):
    data = token.encode()
    with contextlib.suppress(OSError):
        if action in ("append", "save", "patch", "read"):
            with open(path, {"append": "ab", "save": "wb"}.get(action, "r+b")) as file:
                if action != "read":
                    file.write(data)
        elif action == "save atomically":
            with open(f"{path}.{token.strip()}", "wb") as file:
                file.write(data)
            try:
                os.replace(file.name, path)
            except OSError:
                os.unlink(file.name)
        elif action == "empty":
            os.truncate(path, 0)
        elif action == "copy":
            shutil.copyfile(path, other)
        elif action == "mkdir":
            os.makedirs(path, exist_ok=True)
        elif action == "remove":
            shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)
        elif action == "chmod":
            os.chmod(path, 0o700 if int(token[1:]) % 2 else 0o755)
        elif action == "symlink":
            os.symlink(os.path.relpath(other, os.path.dirname(path) or ".").replace("..", "up"), path)
        elif action == "link":
            os.link(path, other, follow_symlinks=False)
        else:
            os.rename(path, other)


if __name__ == "__main__":
    if sys.argv[1:]:
        packages, journal, home = sys.argv[1:]
        sys.path.append(packages)
        from samebits.files.journal import Journal
        from samebits.probe.file_guard import _Guard

        _Guard(Journal(journal, home=home)).install()
    for line in sys.stdin:
        play(*json.loads(line))
        print(flush=True)
