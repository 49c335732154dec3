"""Tables of sensor readings to windows."""
