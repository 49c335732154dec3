"""The one reader of tables, for conversions and for requests: formats, columns, times, ids and row filters."""
