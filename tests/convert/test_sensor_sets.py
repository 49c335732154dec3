"""The public sensor sets."""

import io
from pathlib import Path

import numpy as np
import pytest

from tests.convert.sensing_files import hhar_files, realworld_files, signal, zipped
from tests.convert.support import arrays, convert, refusal, saved
from tests.support import real_data, recx, refused


def text(rows, separator=" "):
    content = io.StringIO()
    np.savetxt(content, rows, "%g", separator)
    return content.getvalue()


def test_hhar_aligns_its_sensors_and_orders_its_handsets_by_time():
    files = hhar_files()
    record = convert("hhar", saved("outer.zip", zipped({"Activity recognition exp.zip": zipped(files)})))
    assert record["rows"] == sum(body.count("\n") for body in files.values())
    assert record["dropped"]["no label"] == 4 * 200 + 50
    got = arrays()
    assert got["classes"].tolist() == ["sit", "walk"] and got["devices"].tolist() == ["nexus4", "samsungold"]
    assert "position" not in got and got["x"].dtype == np.float16
    nexus_walking = (got["device"] == 0) & (got["y"] == 1)
    assert got["start"][nexus_walking].tolist() == [0, 0, 64, 64, 128, 128]
    assert got["recording"][nexus_walking].tolist() == [0, 1, 0, 1, 0, 1]
    expected = np.tile(signal(0.5 + np.arange(64, 192) / 50), 2)
    np.testing.assert_allclose(got["x"][nexus_walking][2], expected, atol=3e-3)
    assert not got["x"][got["device"] == 1, :, 3:].any()


def test_realworld_reads_nested_and_numbered_parts():
    record = convert("realworld", saved("all.zip", zipped(realworld_files())))
    assert record["dropped"]["the other sensor has no readings then"] >= 150
    got = arrays()
    assert got["subjects"].tolist() == ["4", "13"] and got["subject"].tolist() == [1, 1, 2]
    assert got["positions"][got["position"]].tolist() == ["shin", "shin", "forearm"]
    assert got["recording"].tolist() == [0, 1, 2]
    np.testing.assert_allclose(got["x"][1], np.tile(signal(60.31 + np.arange(128) / 50), 2), atol=3e-3)


def test_realworld_names_a_bad_row_or_counts_it():
    paths = [saved(name, body) for name, body in realworld_files().items()]
    saved("proband4/data/acc_lying_head.csv", "id,attr_time,attr_x,attr_y,attr_z\n1,5,0,0,0\n2,25,0")
    refusal("realworld", "proband4", code="bad_row", where="proband4/data/acc_lying_head.csv, line 3")
    assert convert("realworld", "proband4", "--skip-bad-rows")["dropped"]["malformed row"] == 1
    assert "subject is unknown" in refusal("realworld", saved(paths[-1].name, paths[-1].read_bytes()), code="bad_file")


@pytest.mark.slow
def test_combined_is_the_same_from_downloads_and_from_converted_sets():
    raw = {"hhar": saved("h.zip", zipped(hhar_files())), "realworld": saved("r.zip", zipped(realworld_files()))}
    convert("combined", *raw.values())
    direct = arrays()
    assert direct["subjects"].tolist() == ["hhar-a", "realworld-4", "realworld-13"]
    assert direct["classes"][direct["y"][-3:]].tolist() == ["stairsup", "stairsup", "walk"]
    assert direct["devices"][direct["device"][-3:]].tolist() == ["phone", "phone", "watch"]
    for name, path in raw.items():
        recx("convert", name, path, "--name", name)
    for sources in (["dataset_atomic/realworld", "dataset_atomic/hhar/hhar.npz"], ["dataset_atomic/hhar", "r.zip"]):
        convert("combined", *sources)
        np.testing.assert_equal(arrays(), direct)
    assert "No RealWorld file" in refusal("combined", "dataset_atomic/hhar", code="no_data")
    assert "was not made by" in refusal("combined", saved("x/x.npz", zipped({})), "r.zip", code="bad_file")
    assert "damaged" in refusal("combined", saved("y.npz", "text"), "r.zip", code="bad_file")


def test_hapt_cuts_each_labelled_stretch():
    values = np.arange(1500).reshape(500, 3) / 100
    for sensor in ("acc", "gyro"):
        saved(f"RawData/{sensor}_exp01_user07.txt", text(values))
    saved("RawData/labels.txt", "1 7 5 11 140\n1 7 5 141 268\n1 7 7 269 300\n1 7 1 301 500\n")
    assert convert("hapt", "RawData")["dropped"]["postural transition"] == 64
    got = arrays()
    assert got["classes"][got["y"]].tolist() == ["standing", "standing", "walking"]
    np.testing.assert_allclose(got["x"][1], np.hstack([values * 9.80665, values])[140:268], rtol=1e-3)
    saved("RawData/gyro_exp01_user07.txt", text(values[:-1]))
    assert "cut short" in refusal("hapt", "RawData", code="mismatch")


@pytest.fixture
def real_hapt():
    return real_data("raw-samples/hapt/hapt-sample.zip"), real_data("hapt/hapt.npz")


def test_real_hapt_agrees_with_an_independent_conversion(real_hapt):
    convert("hapt", real_hapt[0])
    with np.load(real_hapt[1]) as expected:
        for key in ("x", "y", "subject", "position", "recording"):
            np.testing.assert_array_equal(arrays()[key], expected[key][expected["experiment"] <= 3])


def test_dsads_makes_a_window_of_each_segment_and_unit():
    rows = np.arange(125 * 45).reshape(125, 45) % 1000
    for name in ("a18/p2/s01", "a18/p2/s03", "a01/p2/s01"):
        saved(f"data/{name}.txt", text(rows, ","))
    assert convert("dsads", "data")["kept"] == 3 * 125
    got = arrays()
    right_leg = got["positions"][got["position"]] == "right_leg"
    assert got["classes"][got["y"][right_leg]].tolist() == ["sitting", "jumping", "jumping"]
    assert got["start"][right_leg].tolist() == [0, 0, 256] and got["rate"] == 25
    np.testing.assert_array_equal(got["x"][right_leg][0], rows[[*range(125), 124, 124, 124], 27:33])
    saved("data/a01/p2/s02.txt", text(rows[:9], ","))
    assert "9 rows, not 125" in refusal("dsads", "data", code="bad_file")


def test_wisdm_pairs_the_sensors_of_each_device_and_activity():
    values = np.arange(260 * 3).reshape(260, 3) / 8

    def lines(sign):  # Both activities have the same times.
        rows = [(letter, 5 * 10**7 * n, *sign * row) for letter in "AO" for n, row in enumerate(values)]
        return "".join("1607,{},{},{},{},{};\n".format(*row) for row in rows)

    names = {"raw/watch/accel/data_1607_accel_watch.txt": 1, "raw/watch/gyro/data_1607_gyro_watch.txt": -1}
    inner = zipped({name: lines(sign) for name, sign in names.items()})
    convert("wisdm", saved("uci.zip", zipped({"wisdm-dataset.zip": inner})))
    got = arrays()
    assert got["classes"][got["y"]].tolist() == ["walking", "walking", "playing_catch", "playing_catch"]
    assert got["positions"].tolist() == ["watch_wrist"] and got["rate"] == 20
    np.testing.assert_allclose(got["x"][3], np.hstack([values, -values])[128:256], rtol=1e-3)
    saved("raw/data_1607_accel_watch.txt", lines(1))
    assert "lack these files" in refusal("wisdm", "raw")
    saved("raw/data_1607_gyro_watch.txt", "1607,N,1,0,0,0;")
    assert "line 1" in refusal("wisdm", "raw", code="bad_row")


@pytest.mark.parametrize(
    "kind", ["hhar", "realworld", "combined", "hapt", "dsads", "wisdm", "cifar10", "cifar100", "images"]
)
def test_the_wrong_download_is_refused(kind):
    assert "sources" in refusal(kind, saved("other.zip", zipped({"readme.txt": "x"})))


@pytest.mark.parametrize(
    "words", ["hhar --rate 20", "dsads --window 64", "table --subject s", "sensors --k-core 0", "cifar10 --size 8"]
)
def test_options_of_other_formats_are_refused(words):
    kind, flag, value = words.split()
    assert f"{flag} goes with" in refusal(kind, "unread", flag, value)


def test_a_set_is_replaced_only_with_force():
    source = saved("all.zip", zipped(realworld_files()))
    convert("realworld", source)
    assert "--force" in refused("bad_output", "convert", "realworld", source, "--name", "toy")
    convert("table", saved("events.csv", "user,item,time\nu,i,1700000000\n"))
    assert not Path("dataset_atomic/toy/toy.npz").exists()
