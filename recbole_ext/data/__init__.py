"""From files to ordered, split events and batches."""
