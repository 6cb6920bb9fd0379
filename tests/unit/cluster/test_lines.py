"""A node's output is cut into lines."""

import pytest

from tensorkiln.cluster.lines import LONGEST_LINE, lines_of


@pytest.mark.parametrize("size", [1, 2, 5, 1000])
def test_lines_do_not_depend_on_how_the_bytes_arrive(size):
    printed = "é\r\n\n\r1/2\b\b\b\r2/2\r\r\nno end".encode()
    chunks = [printed[first : first + size] for first in range(0, len(printed), size)]
    assert list(lines_of(chunks, lambda: 0)) == ["é", "", "2/2", "no end"]


def test_a_bar_that_never_ends_its_line_is_shown_now_and_then():
    now = [0]

    def chunks():
        for now[0] in range(25):
            yield b"\b\b\b\r%d" % now[0]
        yield b"\n" + b"x" * LONGEST_LINE
        yield b"y"

    assert list(lines_of(chunks(), lambda: now[0])) == ["10", "21", "24", "x" * LONGEST_LINE, "y"]
