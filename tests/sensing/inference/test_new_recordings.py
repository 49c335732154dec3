"""`recx predict` reads a recording as the training data was read."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import recbole_ext
from recbole_ext.errors import Mismatch
from recbole_ext.runs.provenance import provenance_of
from recbole_ext.sensing.data.loading import load_samples
from recbole_ext.sensing.inference.new_samples import mean_squares, scale_warning
from tests.convert.sensing_files import new_windows
from tests.convert.support import arrays, convert, saved
from tests.sensing.support import TINY
from tests.support import Recorder, raises, recx, recx_json, refused, settings_for

HEADER = ["sample_clock", "member_no", "label", "Acc X (m/s2)", "Acc Y (m/s2)", "Acc Z (m/s2)"]
FLAGS = ["--time", "sample_clock", "--time-format", "ms", "--subject", "member_no", "--rate", 50, "--window", 16]


def recording(name, each, labels=("walk",), without=(), header=True, scale=1.0):
    """Two wearers in turn at 100 Hz, on one clock in milliseconds. The first channel tells them apart."""
    cases = [(member, label) for member in (1, 2) for label in labels for _ in range(each)]
    rows = [[i * 10, m, label, m * scale, np.sin(i / 9) * scale, 9.8 * scale] for i, (m, label) in enumerate(cases)]
    kept = [index for index, column in enumerate(HEADER) if column not in without]
    return saved(name, "\n".join(",".join(str(row[i]) for i in kept) for row in [HEADER] * header + rows))


def read(path, record, **overrides):
    progress, plan = Recorder(), record.get("reading")
    names, x = new_windows(path, (16, 3), record["channels"], 50, progress, plan, **overrides)
    return names, x, " ".join(progress.warnings)


@pytest.mark.slow
def test_the_plan_travels_into_the_run_and_changes_no_digest():
    convert("sensors", recording("old.csv", 640, ("walk", "sit")), *FLAGS)
    recbole_ext.train("FedAvg", "toy", "run", TINY | {"rounds": 1})
    data, x = load_samples(settings_for("toy", "FedAvg")), arrays()["x"]
    older = replace(data, reading=None)
    assert data.fingerprint() == older.fingerprint()
    settings = settings_for("toy", "FedAvg")
    assert provenance_of(settings, data, {}) == provenance_of(settings, older, {})
    Path("dataset_atomic/toy/conversion.json").unlink()

    result = recx("predict", "run", recording("new.csv", 80, without=["label"]), "--json")
    assert [row["sample"] for row in json.loads(result.stdout)] == ["1 0", "1 320", "2 800", "2 1120"]
    assert "scale" not in result.stderr
    assert "scale is far" in recx("predict", "run", recording("g.csv", 80, scale=1 / 9.8)).stderr
    with pytest.warns(UserWarning, match="acc_x/acc_y/acc_z"):
        recbole_ext.load("run").predict(x / 9.8)

    bad = saved("bad.csv", Path("new.csv").read_text().replace("9.8", "oops", 1))
    advice = refused("bad_row", "predict", "run", bad) + recx("predict", "run", bad, "--skip-bad-rows").stderr
    advice += recx("predict", "run", recording("bare.csv", 80, without=HEADER[:3])).stderr
    assert (
        {"--skip-bad-rows", "--rate"}
        <= set(re.findall(r"--[a-z-]+", advice))
        <= set(re.findall(r"--[a-z-]+", recx("predict", "--help").stdout))
    )
    assert len(recx_json("predict", "run", "bare.csv", "--rate", 50)) == 10
    assert len(recx_json("predict", "run", "new.csv", "--where", "member_no=2")) == 2
    np.save("x.npy", x)
    assert "do not apply" in refused("bad_argument", "predict", "run", "x.npy", "--rate", 50)


def test_new_windows_equal_the_training_windows():
    record = convert("sensors", source := recording("old.csv", 80), *FLAGS, "--overlap", 0)
    _, x, warnings = read(source, record)
    np.testing.assert_allclose(x, arrays()["x"], atol=0.01)
    assert not warnings
    _, untimed, warnings = read(recording("new.csv", 80, without=["sample_clock"]), record)
    np.testing.assert_allclose(untimed, x, atol=1e-6)
    assert "100 rows a second" in warnings
    assert "no column 'member_no'" in read(recording("new.csv", 80, without=["member_no"]), record)[2]
    with pytest.raises(Mismatch, match="different units"):
        read(saved("g.csv", source.read_text().replace("m/s2", "g")), record)


@pytest.mark.slow
def test_without_a_plan_the_assumptions_are_stated_and_flags_replace_them():
    record = convert("sensors", source := recording("old.csv", 80), *FLAGS)
    older = {"channels": record["channels"]}
    warnings = read(source, older)[2]
    assert "50 rows a second" in warnings and "'member_no'" in warnings and "--subject" in warnings
    with raises("damaged"):
        read(source, older | {"reading": {"columns": 3}})
    names, _, warnings = read(source, older, time="sample_clock", time_format="ms", subject="member_no")
    assert names == read(source, record)[0] and not warnings


def test_a_recording_without_a_header_may_lack_the_label():
    source = recording("old.csv", 80, header=False)
    record = convert("sensors", source, *FLAGS, "--columns", ",".join(HEADER), "--where", "label!=sit")
    expected = read(source, record)[1]
    for path in (recording("a.csv", 80, ["sit"]), recording("b.csv", 80, header=False, without=["label"])):
        np.testing.assert_equal(read(path, record)[1], expected)
    with pytest.raises(Mismatch, match="--columns"):
        read(recording("c.csv", 80, header=False, without=HEADER[:2]), record)


def test_the_encoding_and_the_conditions_that_select_readings_are_followed():
    text = "t,sensor,x,y,z,label\n" + "".join(f"{i / 50},{s},{i},1,2,a\n" for i in range(32) for s in ("accél", "gyro"))
    source = saved("old.csv", text.encode("cp1252"))
    record = convert("sensors", source, "--encoding", "cp1252", "--where", "sensor=accél", "--window", 16)
    for path in (source, saved("new.csv", text)):
        assert read(path, record)[1][..., 0].ravel().tolist() == list(range(32))


def test_rest_and_a_turned_sensor_are_in_scale_but_other_units_are_not():
    random = np.random.default_rng(0)
    x = random.normal(size=(60, 32, 6)) * np.repeat([0.02, 1, 4], 20)[:, None, None]
    x[np.arange(60), :, np.arange(60) % 3] += 9.8

    def warning(new):
        return scale_warning(mean_squares(new, np.arange(len(new))), mean_squares(x, np.arange(60)), list("abcdef"))

    assert not any(warning(x[row : row + 1]) for row in range(60))
    assert "a/b/c" in warning(x / [9.8, 9.8, 9.8, 1, 1, 1]) and "d/e/f" in warning(x * [1, 1, 1, 57, 57, 57])
