"""A user's own sensor tables, with and without labels."""

from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_ext.convert.sensors.windows import SECOND, Framing, Stream, cut, resample
from recbole_ext.errors import Mismatch, NoData
from recbole_ext.io.workspace import Summary
from tests.convert.sensing_files import EPOCH, new_windows, signal
from tests.convert.support import arrays, convert, refusal, saved
from tests.support import raises, recx

SECONDS = np.arange(64) / 50
HEADER = "time,acc_x,acc_y,acc_z,label"


def table(header=HEADER, time=lambda t: f"{t:.2f}", tail=lambda t: "walk" if t < 0.63 else "sit", values=None):
    rows = zip(SECONDS, signal(SECONDS) if values is None else values, strict=True)
    return "\n".join([header, *(f"{time(t)},{x:.4f},{y:.4f},{z:.4f},{tail(t)}" for t, (x, y, z) in rows)]) + "\n"


def converted(text, *flags):
    convert("sensors", saved("s.csv", text), "--window", 16, *flags)
    return arrays()


def reordered(text, order):
    header, *rows = text.splitlines()
    return "\n".join([header, *np.array(rows)[order]])


def test_windows_stay_within_a_label():
    got = converted(table())
    assert got["classes"][got["y"]].tolist() == ["walk"] * 3 + ["sit"] * 3 and got["rate"] == 50
    assert got["start"].tolist() == [0, 8, 16] * 2 and got["recording"].tolist() == [0, 0, 0, 1, 1, 1]
    assert "subject" not in got and got["channels"].tolist() == ["acc_x", "acc_y", "acc_z"]
    np.testing.assert_allclose(got["x"][4], signal(SECONDS[40:56]), atol=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        table().replace(",", ";").replace(".", ","),
        "Logger export, 2024\n\n" + table("Time (s),Accel X (m/s²),AY,z_acc,Activity").replace("\n", "\r\n,,,,\r\n"),
        table("time_ms,ax,ay,az,label", lambda t: round(t * 1000)),
        table(time=lambda t: EPOCH * 10**9 + round(t * 1e9)),
        table(time=lambda t: datetime.fromtimestamp(EPOCH + t, UTC).isoformat()),
        table("date," + HEADER, lambda t: f"2024-01-31,10:00:{t:05.2f}"),
        table(time=lambda t: f"{t + 9 * (t < 0.63):.2f}"),
        reordered(table(), np.arange(64)[::-1]),
        reordered(table(), np.random.default_rng(0).permutation(64)),
    ],
    ids=["commas", "title", "ms", "ns", "iso", "date", "restart", "reversed", "shuffled"],
)
def test_a_table_as_people_save_it_gives_the_same_windows(text):
    np.testing.assert_equal(converted(text), converted(table()))


def test_subjects_who_share_a_clock_are_apart():
    text = table(HEADER + ",user", tail=lambda t: "walk,s10") + table("", tail=lambda t: "walk,s'2")
    got = converted(text, "--overlap", 0)
    assert got["subjects"][got["subject"] - 1].tolist() == ["s10"] * 4 + ["s'2"] * 4
    assert "repeat a time" in refusal(
        "sensors", saved("s.csv", reordered(table(), np.repeat(np.arange(64), 2))), code="bad_file"
    )


def test_two_spellings_of_an_accent_are_one_subject():
    text = table(HEADER + ",user", tail=lambda t: "walk,Zo\xeb" if t < 0.5 else "walk,Zoe\u0308")
    assert converted(text)["subjects"].tolist() == ["Zo\xeb"]


def test_a_label_in_another_letter_case_is_the_same_class():
    source = saved("s.csv", table().replace("walk", "Walk", 1))
    assert "'Walk' is read as 'walk'" in recx("convert", "sensors", source, "--name", "toy", "--window", 16).stderr
    assert "Walk" not in arrays()["classes"]


def test_other_columns_of_numbers_are_channels_and_keep_their_precision():
    text = table("t,p,q,r,note,gt", tail=lambda t: "fine,walk", values=signal(SECONDS) + 1013)
    got = converted(text)
    assert got["channels"].tolist() == ["p", "q", "r"] and got["x"].dtype == np.float32
    assert converted(text, "--channels", "r,p", "--no-time", "--rate", 4)["x"].shape == (7, 16, 2)
    assert converted(table(values=signal(SECONDS) * 1e6))["x"].dtype == np.float32


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (table().replace("0.0400", "oops", 1), [], "line 3: 'acc_x' is not a number: 'oops'"),
        (table().replace("0.0400", "inf", 1), [], "line 3"),
        (table(time=lambda t: round(t * 1000)), [], "unit is in doubt"),
        (table().partition("\n")[2], [], "no header"),
        (table("time,ax,ay,az,what"), [], "--label"),
        (table(), ["--channels", "acc_w"], "Did you mean"),
        (table(), ["--no-time"], "--rate"),
        (table(), ["--rate", 1000], "too few"),
        (table(), ["--rate", "nan"], "--rate"),
        (table(), [], "64 dropped: too few in a row"),
        (HEADER + "\n", [], "no data rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_bad_tables_are_refused(text, flags, message):
    assert message in refusal("sensors", saved("s.csv", text), *flags)


def test_bad_rows_can_be_counted_instead():
    source = saved("s.csv", table().replace("0.0400", "", 1) + "1,2\n")
    record = convert("sensors", source, "--window", 16, "--skip-bad-rows", "--rate", 50)
    assert record["rows"] == 65 and record["dropped"] == {"malformed row": 1, "'acc_x' is not a number": 1}


@pytest.mark.parametrize("rate", [75, 100, 150, 200])
def test_what_the_lower_rate_cannot_hold_is_filtered_out(rate):
    seconds = np.arange(4 * rate) / rate
    values = signal(seconds) + np.sin(2 * np.pi * 35 * seconds)[:, None]
    got = resample(Stream(np.rint(seconds * SECOND).astype(int), values, np.zeros(len(seconds))), 0, 199, 50)
    np.testing.assert_allclose(got[10:-10], signal(np.arange(10, 189) / 50), atol=0.02)


@given(st.lists(st.lists(st.tuples(st.integers(0, 60), st.integers(-1, 1)), max_size=80), min_size=1, max_size=2))
def test_every_row_is_counted_and_no_window_crosses_a_gap_or_label(sensors):
    streams = []
    for rows in sensors:
        ticks = np.array([tick for tick, _ in rows], np.int64)
        labels = np.array([label if tick % 7 == 0 else tick // 30 for tick, label in rows], np.int64)
        streams.append(Stream(ticks * SECOND // 4, labels[:, None] * 1.0, labels))
    summary = Summary()
    for piece in cut(streams, Framing(4, 3, 2), summary):
        assert piece.label >= 0 and np.allclose(piece.x, piece.label)
        for stream in streams:
            assert np.abs(stream.times[:, None] - piece.times).min(axis=0).max() <= SECOND / 2
    assert summary.kept + summary.dropped.total() == sum(map(len, sensors))


def unlabelled(text, shape, channels=(), rate=None):
    return new_windows(saved("new.csv", text), shape, list(channels), rate)


def test_new_readings_are_matched_by_name_resampled_and_named():
    names, x = unlabelled(table("time,AZ,ay,ax,label"), (16, 2), ["acc_x", "acc_z"], 25)
    assert names == ["0.00", "0.64"]
    np.testing.assert_allclose(x[1, :8], signal(SECONDS[32:48:2])[:, [2, 0]], atol=0.01)
    with raises("missing_column", column="gyro_x"):
        unlabelled(table(), (16, 1), ["gyro_x"])
    with pytest.raises(NoData, match="no unbroken stretch of 128"):
        unlabelled(table(), (128, 3), rate=50)


def test_new_readings_need_no_names_times_or_labels():
    names, x = unlabelled("p,q\n1,2\n3,4\n5,6\n7,8\n9,10\n", (2, 2), rate=50)
    assert names == ["row 1", "row 3"] and x.ravel().tolist() == list(range(1, 9))
    assert unlabelled(table("t,p,q,r,label", tail=lambda t: 1), (32, 3))[0] == ["0.00", "0.64"]
    with pytest.raises(Mismatch, match="takes 6 channels"):
        unlabelled(table(), (16, 6))
