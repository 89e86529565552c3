from barca.runtime.dispatch.output import Lines
from barca.runtime.messages import mark


def said(*chunks):
    lines = Lines("stdout")
    printed = [each for chunk in chunks for each in lines.feed(chunk)] + lines.feed(b"", end=True)
    return [(each.task, each.position, line) for each in printed for line in each.lines]


def test_lines_go_to_their_job_wherever_the_stream_is_cut():
    stream = mark(1, 0) + "one\n\nzwö".encode() + mark(1, 1) + mark(2, 300) + b"three\nfour"
    expected = [(1, 0, "one"), (1, 0, ""), (1, 0, "zwö"), (2, 300, "three"), (2, 300, "four")]
    for cut in range(len(stream)):
        assert said(stream[:cut], stream[cut:]) == expected
    assert said(*(bytes([byte]) for byte in stream)) == expected


def test_a_line_is_held_until_it_is_whole():
    lines = Lines("stdout")
    assert lines.feed(mark(1, 0) + b"ha") == []
    assert [(each.task, each.position, each.lines) for each in lines.feed(b"lf\n")] == [(1, 0, ["half"])]


def test_a_redrawn_line_keeps_what_it_showed_last():
    assert said(b"10%\r50%\r100%\r\nnext\r\n") == [(0, 0, "100%"), (0, 0, "next")]


def test_a_redrawn_line_is_passed_on_as_it_changes_wherever_the_stream_is_cut():
    lines = Lines("stderr")
    for data, expected in [
        (b"start\n\r10%", (["start"], "10%")),
        (b"\r20%\r3", ([], "3")),
        (b"0%\r\r", ([], "30%")),
        (b"40%\r", ([], "40%")),
        (b"\n", (["40%"], "")),
    ]:
        assert [(each.lines, each.redrawn) for each in lines.feed(data)] == [expected]


def test_only_the_last_of_any_number_of_redraws_becomes_a_line():
    assert said(*(b"\r%100d" % n for n in range(30_000))) == [(0, 0, f"{29_999:100}")]
    nested = b"\router 0\n\rinner 0\x1b[A\n\rinner 1\x1b[A\n\r       \x1b[A\router 1\n"
    assert said(nested) == [(0, 0, "outer 0"), (0, 0, "outer 1")]


def test_a_bar_that_erases_itself_leaves_no_line():
    assert said(b"\r50%", b"\r   \r") == said(b"\r50%\r\x1b[K") == []
    assert said(b"\r\n  \r\n") == [(0, 0, ""), (0, 0, "  ")]


def test_bytes_that_are_not_text_are_spelled_out():
    assert said(b"\xff\0\n") == [(0, 0, "\\xff\0")]


def test_an_endless_line_is_passed_on_in_pieces():
    lines = Lines("stdout")
    passed = sum(len(each.lines[0]) for _ in range(48) for each in lines.feed(b"x" * 65536))
    assert passed >= 2 << 20


def test_a_secret_is_redacted_wherever_the_stream_is_cut():
    def redact(text):
        return text.replace("hunter2", "*")

    def passed_on(*chunks):
        lines = Lines("stdout")
        printed = [each for chunk in chunks for each in lines.feed(chunk, False, redact)]
        return "".join(line for each in printed + lines.feed(b"", True, redact) for line in each.lines)

    assert passed_on(b"a hun", b"ter2 b\nhunt", b"er2") == "a * b*"
    endless = b"hunter2" * 500_000
    assert passed_on(*(endless[at : at + 65536] for at in range(0, len(endless), 65536))) == "*" * 500_000
