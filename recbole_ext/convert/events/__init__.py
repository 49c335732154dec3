"""Tables of events to atomic files."""
