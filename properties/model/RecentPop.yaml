# The score is ln(1 + the count in the last `recent_days`). It is meant for a split by time.

epochs: 1
