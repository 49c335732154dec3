"""`python -m recbole_ext` is the same as `recx`."""

import importlib

importlib.import_module("recbole_ext.cli.main").main()
