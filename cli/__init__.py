"""The recx command. Each module parses one command's arguments, calls the library and prints."""
