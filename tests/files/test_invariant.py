"""Random operations of a guarded process against those of an outsider, with kills of the process and of the rollback.

Whatever is written is a line that no other write has, and whose first letter tells who wrote it.
"""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import operations
import pytest

import samebits
from samebits.files.journal import Journal
from samebits.files.keeping import Keep
from samebits.files.leftovers import lay_out
from samebits.files.rollback import roll_back
from samebits.files.syscalls import SyscallGuard

NAMES = ["a", "b", "c", "a/a", "a/b", "b/a", "c/a", "a/a/a"]
WRITES = ["append", "append", "save", "save", "save atomically", "patch", "read", "empty", "copy"]
ACTIONS = [*WRITES, "mkdir", "mkdir", "mkdir", "remove", "rename", "rename", "symlink", "link", "chmod"]
GUARDS = ["syscalls", "python"] if sys.platform == "linux" else ["python"]
ROUNDS = [0, *(pytest.param(number, marks=pytest.mark.sweep) for number in range(1, 20))]


class Game:
    def __init__(self, root, seed):
        self.choose, self.seed = random.Random(seed), seed
        self.root, self.folder, self.home = root, root / "project", root / "home"
        self.folder.mkdir(parents=True)
        self.check = self.home / "check"
        self.log, self.trials = [], 0

    def operation(self, who, actions=ACTIONS, names=NAMES):
        self.log.append([self.choose.choice(actions), *self.choose.sample(names, 2), f"{who}{len(self.log):04}\n"])
        return self.log[-1]

    def outside(self, operation, folder=None):
        action, path, other, token = operation
        operations.play(action, *(os.path.join(folder or self.folder, name) for name in (path, other)), token)

    def new_journal(self):
        self.trials += 1
        (trial := self.check / f"scratch/run-{self.trials}").mkdir(parents=True)
        self.journal = Journal(str(trial / "journal"), home=str(self.home))
        self.journal.begin(str(self.folder)).close()

    @contextlib.contextmanager
    def trial(self, guard_name, *, with_kill=True):
        """Gives the function that plays an operation in the guarded process."""
        self.new_journal()
        command = [sys.executable, "-I", "-S", operations.__file__]
        options = {"cwd": self.folder, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        guard = SyscallGuard(self.journal)
        if guard_name == "python":
            packages = str(Path(samebits.__file__).parents[1])
            process = subprocess.Popen([*command, packages, self.journal.folder, str(self.home)], **options)
        else:
            # The kill comes when the journal has heard of a change, and before the change is made.
            before, last = guard._before, self.choose.randrange(1, 60) if with_kill else -1

            def before_then_kill(number, thread, arguments):
                error = before(number, thread, arguments)
                if guard.calls_read == last:
                    os.kill(thread, signal.SIGKILL)
                return error

            guard._before = before_then_kill
            process = guard.launch(command, **options)

        def play(operation):
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps(operation).encode() + b"\n")
            process.stdout.readline()

        with process:
            yield play
        assert process.returncode in (0, -signal.SIGKILL) and not guard.refused, (self.seed, guard.refused)

    def roll_back(self, *, with_kill=False):
        def attempt():
            journal = Journal(self.journal.folder, home=str(self.home))
            return roll_back(journal, Keep(str(self.check / f"run-{self.trials}"), str(self.folder)))

        if with_kill:
            calls = iter(range(self.choose.randrange(1, 1200)))

            def count(frame, event, function):
                if event == "c_call" and getattr(function, "__module__", "") in ("posix", "io", "_io"):
                    next(calls, None) is None and os._exit(0)

            if not (child := os.fork()):
                sys.setprofile(count)
                try:
                    attempt()
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
        rollback = attempt()
        assert not rollback.errors, self
        return rollback

    def __repr__(self):
        return f"seed {self.seed}: {[' '.join(each).strip() for each in self.log]}"


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]


def lines(paths, who):
    return {line for path in paths for line in re.findall(rf"[{who}]\d{{4}}", path.read_text())}


def state(folder, *, details=False):
    found = {}
    for path in folder.rglob("*"):
        status, name = path.lstat(), str(path.relative_to(folder))
        found[name] = os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_text()
        if details and not path.is_symlink():
            found[name] = found[name], status.st_mode, path.is_file() and status.st_mtime_ns
    return found


def games(tmp_path, number, count):
    for seed in range(number * count, (number + 1) * count):
        yield (game := Game(tmp_path / str(seed), seed))
        shutil.rmtree(game.root)


@pytest.mark.parametrize("number", ROUNDS)
@pytest.mark.parametrize("guard", GUARDS)
def test_a_trial_alone_is_undone_exactly_and_can_be_laid_out_again(tmp_path, guard, number):
    for game in games(tmp_path, number, 30):
        for _ in range(15):
            game.outside(game.operation("u"))
        before = state(game.folder, details=True)
        with game.trial(guard) as play:
            for _ in range(20):
                play(game.operation("t"))
        after = state(game.folder)
        names = [(path.stat().st_ino) for path in files(game.folder)]
        is_killed = game.seed % 2
        rollback = game.roll_back(with_kill=is_killed)
        assert (state(game.folder, details=True), rollback.notes) == (before, []), game
        if not is_killed:
            game.new_journal()
            lay_out(rollback.changes, game.journal)
            # A change shows under a file's other names too, unrecorded.
            is_linked = len(set(names)) < len(names) or any(each[0] == "link" for each in game.log)
            assert is_linked or state(game.folder) == after, game
            assert (game.roll_back().notes, state(game.folder, details=True)) == ([], before), game


@pytest.mark.parametrize("number", ROUNDS)
@pytest.mark.parametrize("guard", GUARDS)
def test_without_a_conflict_it_ends_as_if_the_outsider_had_been_alone(tmp_path, guard, number):
    """They share folders, which either may make, logs to append to, and a file that the trial only opens."""
    for game in games(tmp_path, number, 30):
        (alone := game.root / "alone").mkdir()

        def operation(who, game=game):
            own = [f"{folder}{who.replace('u', 't')}{name}" for folder in ("", "runs/", "runs/x/") for name in "12"]
            choices = [
                ([each for each in ACTIONS if each not in ("mkdir", "symlink")], own),
                (["append"], ["log", "runs/log"]),
                (["read"] if who == "t" else WRITES[:-1], ["db", "runs/db"]),
            ]
            return game.operation(who, *game.choose.choice([choices[0], *choices]))

        def outside(who, game=game, alone=alone):
            chosen = operation(who)
            for folder in (game.folder, alone):
                game.outside(["mkdir", os.path.dirname(chosen[1]) or ".", "", ""], folder)
                game.outside(["mkdir", os.path.dirname(chosen[2]) or ".", "", ""], folder)
                game.outside(chosen, folder)

        for _ in range(game.choose.randrange(10)):
            outside("u")
        with game.trial(guard) as play:
            play(["mkdir", "runs/x", "", ""])
            for _ in range(30):
                play(operation("t")) if game.choose.random() < 0.6 else outside("o")
        game.roll_back()
        ours, theirs = (
            {name: text for name, text in state(each).items() if text is not None} for each in (game.folder, alone)
        )
        assert ours == theirs, game


@pytest.mark.parametrize("number", ROUNDS)
@pytest.mark.parametrize("guard", GUARDS)
def test_in_any_conflict_nothing_is_lost_and_nothing_is_passed_over_in_silence(tmp_path, guard, number):
    for game in games(tmp_path, number, 120 if guard == "syscalls" else 30):
        # A copy would make one line stand for two writes.
        actions = [action for action in ACTIONS if action != "copy"]
        for _ in range(15):
            game.outside(game.operation("u", actions))
        owed = lines(files(game.folder), "u")
        with game.trial(guard) as play:
            for _ in range(30):
                if game.choose.random() < 0.6:
                    play(game.operation("t", actions))
                    continue
                before = lines(files(game.folder), "uo")
                game.outside(game.operation("o", actions))
                after = lines(files(game.folder), "uo")
                owed = owed - (before - after) | (after - before)
        standing = lines(files(game.folder), "uot")
        is_killed = game.seed % 4 == 0
        notes = game.roll_back(with_kill=is_killed).notes
        conflicts = files(game.check / "conflicts")
        assert owed <= lines(files(game.folder) + conflicts, "uo"), game
        assert standing <= lines(files(game.folder) + files(game.check), "uot"), game
        if not is_killed:
            assert all(any(note.endswith(str(path)) for note in notes) for path in conflicts), game
            # The outsider may have taken the trial's work to a path that the trial never touched.
            if not any(each[0] in ("rename", "link") and each[3][0] == "o" for each in game.log):
                stayed = [path for path in files(game.folder) if lines([path], "t")]
                named = {
                    path.stat().st_ino
                    for path in stayed
                    for note in notes
                    if note.startswith(f"{path.relative_to(game.folder)} ")
                }
                assert {path.stat().st_ino for path in stayed} == named, game
