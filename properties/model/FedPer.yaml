# It has the settings of sensing.yaml alone.
