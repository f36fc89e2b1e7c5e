"""Any sequence of changes that went through the journal is undone exactly."""

import contextlib
import os
import random
import shutil

import pytest

from samebits.files.journal import Journal
from samebits.files.rollback import lay_out, roll_back

NAMES = ["a", "b", "a/a", "a/b", "b/a", "a/a/a", "c", "c/a"]


def change(folder, choose, protect):
    path, other = (str(folder / name) for name in choose.sample(NAMES, 2))
    action = choose.choice(["write", "write", "mkdir", "mkdir", "remove", "rename", "symlink", "link", "chmod"])
    with contextlib.suppress(OSError):
        protect(path, follow=action in ("write", "chmod"), tree=action in ("rename", "remove"))
        if action == "write":
            with open(path, "a") as file:
                file.write(str(choose.random()))
        elif action == "mkdir":
            os.mkdir(path)
        elif action == "remove":
            shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)
        elif action == "chmod":
            os.chmod(path, choose.choice([0o700, 0o755]))
        elif action == "symlink":
            os.symlink(other, path)
        else:
            protect(other, follow=False, tree=True)
            os.rename(path, other) if action == "rename" else os.link(path, other, follow_symlinks=False)


def journal_in(folder):
    folder.mkdir()
    return Journal(str(folder), ours=str(folder))


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in (0, 100, 200)], ids=str)
def test_random_changes_are_undone_and_can_be_laid_out_again(project, tmp_path, seeds):
    folder = project.folder

    def contents():
        return {
            path: found[0] if isinstance(found, tuple) else path.is_dir() for path, found in project.snapshot().items()
        }

    for seed in seeds:
        choose = random.Random(seed)
        for _ in range(12):
            change(folder, choose, lambda *_, **__: None)
        before = project.snapshot()
        journal = journal_in(tmp_path / "journal")
        for _ in range(15):
            change(folder, choose, journal.protect)
        after, linked = contents(), any(path.is_file() and path.stat().st_nlink > 1 for path in folder.rglob("*"))
        rollback = roll_back(journal.folder, str(tmp_path / f"kept-{seed}"), str(folder))
        assert (project.snapshot(), rollback.errors) == (before, []), seed

        journal = journal_in(tmp_path / "journal")
        lay_out(rollback.changes, journal)
        assert linked or contents() == after, seed  # A change shows under a file's other names too, unrecorded.
        roll_back(journal.folder, None, str(folder))
        assert project.snapshot() == before, seed
        shutil.rmtree(folder)
        folder.mkdir()
