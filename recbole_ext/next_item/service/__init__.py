"""What a finished next-item run does: lists, live events, later scores, promotion and exports."""
