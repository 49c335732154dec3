import subprocess
import sys

import pytest

from tests.convert.support import saved, written

# A new process, because the flags and the SQL are derived from the table when their modules are imported.
WITH_NEW_ROLES = """
import sys
from recbole_ext.io.names import ROLES, USUAL, Role
ROLES["play_time"] = Role("float", ["playtime"])
ROLES["group"] = Role("token", ["group"])
ROLES["text"] = Role("token", ["text"])
USUAL |= {name: role.usual_names for name, role in ROLES.items()}
import recbole_ext.cli.convert
assert not {"duckdb", "numpy", "torch"} & sys.modules.keys(), "--help would be slow"
from recbole_ext.cli.main import main
main()
"""


@pytest.mark.slow
def test_one_entry_adds_an_optional_column_and_its_flag():
    events = "user,item,time,Group,text,watched,rating\nu,a,1970-01-02,x  y,t,1.5,4\nu,b,1970-01-03,z,t,long,5\n"
    saved("a.csv", events)
    saved("i.csv", "item,group\na,g\n")
    command = [sys.executable, "-c", WITH_NEW_ROLES, "convert", "table", "a.csv", "--name", "toy"]
    command += ["--play-time", "watched", "--item-file", "i.csv"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert "line 3: play_time is not a number: 'long'. See --play-time." in " ".join(refused.stderr.split())
    subprocess.run([*command, "--skip-bad-rows"], check=True)
    header, row = written()
    assert header[2:] == ["rating:float", "play_time:float", "timestamp:float", "group:token", "text:token"]
    assert row == ["u", "a", "4", "1.5", "86400", "x y", "t"]
    assert written("item")[0] == ["item_id:token", "item_group:token"]
