# The server weights each upload by the client's number of training samples.
