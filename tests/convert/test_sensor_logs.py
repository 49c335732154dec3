"""Sensor logs as they are published: several files, lost rows, and labels to leave out."""

import numpy as np
import pytest

from recbole_ext.convert.sensors.table import sampling_interval
from tests.convert.support import arrays, convert, refusal, saved
from tests.support import recx

BARE = ["--columns", "time,activity,ax,ay,az", "--window", 16, "--overlap", 0]


def bare(labels, lost=()):
    """100 Hz, with no header. The first channel counts the rows."""
    return "".join(f"{8 + i / 100:.2f} {label} {'NaN' if i in lost else i} 1 9.8\n" for i, label in enumerate(labels))


def headed(header="time_s,subject,label,acc_x,acc_y,acc_z", subject="anna", labels="12", time=lambda i: i / 10):
    return header + "".join(f"\n{time(i)},{subject},{labels[i // 16]},{i},1,2" for i in range(32))


def run(*arguments):
    return recx("convert", "sensors", *arguments, "--name", "toy", "--force")


def test_lost_rows_do_not_lower_the_rate():
    record = convert("sensors", saved("s.dat", bare([1] * 32 + [2] * 32, lost=(10, 40))), *BARE, "--skip-bad-rows")
    assert (record["rate"], record["counts"]["samples"], record["kept"]) == (100, 4, 62)
    assert arrays()["x"][..., 0].ravel().tolist() == list(range(64))


@pytest.mark.parametrize(
    ("rate", "lost", "jitter", "resolution"),
    [
        *((100, lost, jitter, 1e-6) for lost in (0, 0.03, 0.3, 0.55) for jitter in (0, 0.05)),
        (50, 0, 0.3, 1e-6),
        (60, 0.05, 0, 1e-3),
        (64, 0, 0, 1e-2),
        (75, 0, 0, 1e-2),
        (400, 0, 0, 1e-3),
    ],
)
def test_the_rate_survives_lost_rows_jitter_and_rounded_clocks(rate, lost, jitter, resolution):
    random = np.random.default_rng(0)
    seconds = np.sort(np.arange(5000) + random.normal(0, jitter, 5000))[random.random(5000) >= lost] / rate
    steps = np.diff(np.rint(seconds / resolution))
    assert 1 / (sampling_interval(steps[steps > 0]) * resolution) == pytest.approx(rate, rel=0.005)


@pytest.mark.slow
def test_subjects_come_from_the_names_of_files_or_folders():
    for name in ("logs/a/subject201.dat", "logs/a/subject202.dat", "logs/b/subject202.dat"):
        saved(name, bare([1] * 32 + [2] * 32))
    assert "--subject-from" in run("logs", *BARE).stderr and "subjects" not in arrays()
    assert "pooled" not in run("logs", *BARE, "--subject", "").stderr
    assert "subject from the file's name" in run("logs", *BARE, "--subject-from", "file").stdout
    assert arrays()["subjects"][arrays()["subject"] - 1].tolist() == ["subject201"] * 4 + ["subject202"] * 8
    run("logs", *BARE, "--subject-from", "folder")
    assert arrays()["subjects"][arrays()["subject"] - 1].tolist() == ["a"] * 8 + ["b"] * 4
    assert "all files are of 'a'" in run("logs/a", *BARE, "--subject-from", "folder").stderr
    assert "not both" in refusal(
        "sensors", "logs", *BARE, "--subject-from", "file", "--subject", "ax", code="bad_argument"
    )


def test_a_label_can_be_dropped_even_if_its_rows_are_bad_or_fill_a_file():
    source = saved("s.dat", bare([1] * 32 + [0] * 32 + [2] * 32, lost=[40]))
    record = convert("sensors", saved("r.dat", bare([0] * 8)), source, *BARE, "--where", "activity!=0")
    assert record["counts"] == {"samples": 4, "classes": 2} and record["dropped"] == {"does not meet activity!=0": 40}
    assert "no row has 'none'." in run(source, *BARE, "--where", "activity!=0,none").stderr
    refusal("sensors", source, *BARE, "--where", "activty!=0", code="missing_column", column="activty")


@pytest.mark.parametrize("order", ["forwards", "backwards", "shuffled", "untimed"])
def test_no_window_spans_dropped_rows(order):
    lines = np.array(bare([1] * 20 + [0] + [1] * 20).splitlines())
    lines = {"backwards": lines[::-1], "shuffled": np.random.default_rng(0).permutation(lines)}.get(order, lines)
    flags = ["--no-time", "--rate", 100] if order == "untimed" else []
    convert("sensors", saved("s.dat", "\n".join(lines)), *BARE, "--where", "activity!=0", *flags)
    assert arrays()["x"][..., 0].tolist() == [list(range(16)), list(range(21, 37))]


def test_the_rows_of_another_sensor_break_no_window():
    rows = "".join(f"{i / 50},{kind},{i * kind},1,2,walk\n" for i in range(32) for kind in (1, 4))
    record = convert("sensors", saved("s.csv", "t,type,x,y,z,label\n" + rows), "--where", "type=1", "--window", 32)
    assert record["channels"] == ["x", "y", "z"] and arrays()["x"][0, :, 0].tolist() == list(range(32))


IN_METRES = "time_s,subject,label,Acc X (m/s^2),Acc Y (m/s^2),Acc Z (m/s^2)"


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (headed(IN_METRES), headed(IN_METRES.replace("m/s^2", "g")), "different units"),
        (headed(), headed().replace("time_s", "time_ms"), "'time_ms' in b.csv, but 'time_s'"),
        (headed(), headed().replace("label", "class"), "The label column is"),
        (headed(), headed().replace("subject", "who"), "has a subject column"),
        (headed().replace("acc_z", "other"), headed(), "--channels"),
        (
            headed("time,user,label,ax,ay,az", time=lambda i: 1.7e9 + i / 10),
            headed("time,user,label,ax,ay,az", time=lambda i: 1.7e12 + i * 100),
            "milliseconds in b.csv, but seconds",
        ),
    ],
    ids=["units", "time unit", "label", "subject", "channels", "times"],
)
def test_files_that_disagree_are_refused(first, second, message):
    assert message in refusal("sensors", saved("a.csv", first), saved("b.csv", second), "--window", 8, code="mismatch")


def test_a_unit_may_be_spelt_differently_and_a_missing_one_is_pointed_out():
    first = saved("a.csv", headed(IN_METRES))
    assert "m/s" not in run(first, saved("b.csv", headed(IN_METRES.replace("^2", "²"))), "--window", 8).stderr
    assert "taken to be in m/s2" in run(first, saved("b.csv", headed()), "--window", 8).stderr


@pytest.mark.parametrize(("subject", "other"), [("ANNA", "anna"), ("7", "7.0"), ("07", "7")])
def test_labels_and_subjects_in_two_spellings_are_one(subject, other):
    sources = saved("a.csv", headed(subject=subject)), saved("b.csv", headed(subject=other, labels=["1.0", "2.0"]))
    run(*sources, "--window", 8)
    assert (arrays()["classes"].tolist(), arrays()["subjects"].tolist()) == (["1", "2"], [subject])


def test_a_file_at_another_rate_is_pointed_out():
    sources = saved("a.csv", headed()), saved("b.csv", headed(time=lambda i: i / 5))
    assert "b.csv (5 Hz)" in run(*sources, "--window", 8).stderr
    assert "Hz" not in run(*sources, "--window", 8, "--rate", 5).stderr


def test_the_plan_is_printed_and_stored():
    noted = "\n".join(f"{line},note" for line in headed().splitlines())
    sources = saved("a.csv", headed()), saved("b.csv", noted)
    shown = run(*sources, "--window", 8, "--rate", 5).stdout
    assert "Times: read as seconds, with 10 rows a second" in shown and "Unused columns: note" in shown
    plan = convert("sensors", *sources, "--window", 8)["reading"]
    assert plan["columns"] == {"time": "time_s", "label": "label", "subject": "subject"} and plan["unused"] == ["note"]


def test_pamap2():
    parts = ["temp", *(f"{kind}_{axis}" for kind in ("acc", "acc6", "gyro", "mag") for axis in "xyz"), *"abcd"]
    header = [
        "time",
        "activity",
        "heart_rate",
        *(f"{imu}_{part}" for imu in ("hand", "chest", "ankle") for part in parts),
    ]
    for name in ("Protocol/subject101.dat", "Protocol/subject102.dat", "Optional/subject101.dat"):
        rows = (
            f"{8.38 + i / 100:.2f} {label} {'NaN' if i % 11 else 104} " + " ".join([str("NaN" if i == 50 else i)] * 51)
            for i, label in enumerate([0] * 40 + [1] * 32 + [0] * 5 + [24] * 32)
        )
        saved(f"PAMAP2/{name}", "\n".join(rows))
    flags = ["--columns", ",".join(header), "--subject-from", "file", "--where", "activity!=0", "--skip-bad-rows"]
    record = convert("sensors", "PAMAP2", *flags, "--channels", "hand_acc_x,ankle_gyro_z", "--window", 32)
    assert record["counts"] == {"samples": 6, "classes": 2, "subjects": 2} and record["rate"] == 100
    assert arrays()["x"][0, :, 1].tolist() == list(range(40, 72))
    assert "heart_rate" in convert("sensors", "PAMAP2", *flags, "--window", 32)["reading"]["unused"]


def test_wisdm():
    def rows(user, label, start):
        return [f"{user},{label},{start + i * 50_000_000},{i},12.68,0.5;" for i in range(32)]

    copied = [row for row in rows(17, "Walking", 57_000_000_000_000) for _ in range(2)]
    jogging = rows(33, "Jogging", 49_105_962_326_000)
    lines = [*jogging[:9], *["33,Jogging,0,0,0,0.0;"] * 20, *jogging[9:], "", *rows(33, "Walking", 10**12), *copied]
    source = saved("WISDM_ar_v1.1_raw.txt", "\n".join(lines))
    flags = ["--columns", "user,activity,timestamp,x,y,z", "--window", 32, "--skip-bad-rows"]
    assert "--time-format" in refusal("sensors", source, *flags, code="ambiguous")
    record = convert("sensors", source, *flags, "--time-format", "ns")
    assert record["counts"] == {"samples": 3, "classes": 2, "subjects": 2} and record["rate"] == 20
    assert record["dropped"] == {"the time is 0": 20, "repeated time": 32}
    assert arrays()["x"][..., 0].tolist() == [list(range(32))] * 3 and record["channels"] == ["x", "y", "z"]
