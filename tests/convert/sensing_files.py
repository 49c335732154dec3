"""Generated files in the layouts of the public sensor sets. Signals are functions of time, so alignment shows."""

import io
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from recbole_ext.convert.request import TableFlags
from recbole_ext.progress import SILENT
from recbole_ext.sensing.inference.new_samples import unlabelled_samples

EPOCH = 1_424_696_631


def signal(seconds):
    """[n, 3], slow enough to pass any of the filters."""
    return np.stack([np.sin(2 * seconds), np.cos(3 * seconds), np.sin(seconds) + 1], axis=1)


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, body in members.items():
            archive.writestr(name, body)
    return content.getvalue()


def hhar_files():
    """Two nexus4 handsets at once, one with a clock of its own; and a samsungold with no gyroscope."""
    files = {}
    for sensor, delay in (("accelerometer", 0), ("gyroscope", 0.5)):
        lines = []
        for device, rate, origin in (("nexus4_1", 200, EPOCH), ("nexus4_2", 200, 27_920), ("samsungold_1", 50, EPOCH)):
            if device == "samsungold_1" and delay:
                continue
            seconds = np.arange(delay, 14, 1 / rate)
            for t, (x, y, z) in zip(seconds, signal(seconds), strict=True):
                label = "walk" if t < 6 else "null" if t < 7 else "sit"
                clocks = f"{EPOCH * 1000 + round(t * 1e3)},{origin * 10**9 + round(t * 1e9)}"
                lines.append(f"0,{clocks},{x:.5f},{y:.5f},{z:.5f},a,{device[:-2]},{device},{label}")
        np.random.default_rng(0).shuffle(lines)
        header = "Index,Arrival_Time,Creation_Time,x,y,z,User,Model,Device,gt"
        files[f"Activity recognition exp/Phones_{sensor}.csv"] = "\n".join([header, *lines])
    return files


def _realworld_table(begin, end):
    seconds = np.arange(begin, end, 0.02)
    rows = zip(seconds, signal(seconds), strict=True)
    lines = (f"1,{EPOCH * 1000 + round(t * 1e3)},{x:.5f},{y:.5f},{z:.5f}" for t, (x, y, z) in rows)
    return "\n".join(["id,attr_time,attr_x,attr_y,attr_z", *lines])


def realworld_files():
    """Zips within zips, a lone second part, a position with one sensor, and another sensor's files."""
    files = {"proband4/data/mag_walking_csv.zip": b"unread", "proband4/data/acc_walking_sqlite.zip": b"unread"}
    for short, long, first, delay in (("acc", "acc", "_1", 0), ("gyr", "Gyroscope", "", 0.31)):
        parts = {
            f"{short}_climbingup{first}_csv.zip": {f"{long}_climbingup_shin.csv": _realworld_table(delay, 3)},
            f"{short}_climbingup_2_csv.zip": {f"{long}_climbingup_2_shin.csv": _realworld_table(60 + delay, 63)},
        }
        files[f"proband4/data/{short}_climbingup_csv.zip"] = zipped({name: zipped(p) for name, p in parts.items()})
        tables = {f"{long}_walking_2_forearm.csv": _realworld_table(delay, 3)}
        tables |= {"acc_walking_2_head.csv": _realworld_table(0, 3)} if short == "acc" else {}
        files[f"proband13/data/{short}_walking_csv.zip"] = zipped(tables)
    return files


def new_windows(path, shape, channels, rate, progress=SILENT, plan=None, **flags):
    """A new recording's names and windows, for a run whose training data had this form."""
    trained = SimpleNamespace(shape=shape, channels=list(channels), rate=rate, reading=plan, classes=[])
    return unlabelled_samples(Path(path), trained, TableFlags(**flags), progress)
