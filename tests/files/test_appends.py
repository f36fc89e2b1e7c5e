"""Appends of several threads may land in another order than the guard saw them in."""

import random

import pytest

from samebits.files.contents import Contents

MINE = b"the user's log\n"


def left_after_removal(path, appended, landed):
    contents = Contents()
    for start, data in appended:
        contents.append(len(MINE) + start, data)
    path.write_bytes(MINE + landed)
    with path.open("r+b") as file:
        contents.remove_appended(file.fileno())
    return path.read_bytes()


def race(rng, make_piece, *, with_other_writer):
    """What the guard saw, what landed, and the other writer's part of that."""
    appended, landed, others, waiting = [], b"", b"", []
    while len(appended) < 60 or waiting:
        if len(appended) < 60 and len(waiting) < 4 and rng.random() < 0.6:
            waiting.append(make_piece())
            appended.append((len(landed), waiting[-1]))
        elif waiting:
            landed += waiting.pop(rng.randrange(len(waiting)))
        if with_other_writer and rng.random() < 0.1:
            landed, others = landed + b"another program\n", others + b"another program\n"
    return appended, landed, others


def test_a_line_is_not_found_in_the_end_of_one_that_overtook_it(tmp_path):
    assert left_after_removal(tmp_path / "log", [(0, b"1\n"), (0, b"11\n")], b"11\n1\n") == MINE


@pytest.mark.parametrize("with_other_writer", [False, True])
def test_lines_in_any_order(tmp_path, with_other_writer):
    rng = random.Random(0)
    for _ in range(200):
        appended, landed, others = race(
            rng, lambda: b"%d\n" % rng.choice([1, 2, 11, 21, 121]), with_other_writer=with_other_writer
        )
        assert left_after_removal(tmp_path / "log", appended, landed) == MINE + others


def test_pieces_without_line_ends_in_any_order(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        appended, landed, _ = race(rng, lambda: bytes(rng.choices(b"01", k=rng.randint(1, 4))), with_other_writer=False)
        assert left_after_removal(tmp_path / "log", appended, landed) == MINE


def test_another_programs_line_stays_though_it_is_as_long_as_an_append_that_failed(tmp_path):
    assert left_after_removal(tmp_path / "log", [(0, b"ours\n"), (5, b"lost\n")], b"ours\nkept\n") == MINE + b"kept\n"


@pytest.mark.parametrize("start", [0, 5])
def test_an_append_that_a_kill_cut_short(tmp_path, start):
    assert left_after_removal(tmp_path / "log", [(0, b"ours\n"), (start, b"half\n")], b"ours\nha") == MINE
