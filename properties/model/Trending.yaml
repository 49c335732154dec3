# The score is the log of a count in which an event weighs half after each `trend_half_life`. Validation chooses that,
# from five minutes to a year.

epochs: 1
