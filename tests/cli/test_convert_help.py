from recbole_ext.convert.request import FORMATS
from tests.support import recx


def test_help_shows_one_formats_options():
    overview = recx("convert", "--help").stdout
    assert all(f"\n  {name} " in overview for name in FORMATS) and "--window" not in overview
    table = recx("convert", "--name", "images", "TABLE", "--help").stdout
    assert "--session" in table and "--window" not in table and "--size" not in table
    images = recx("convert", "images", "-h").stdout
    assert "--size" in images and "--user" not in images
