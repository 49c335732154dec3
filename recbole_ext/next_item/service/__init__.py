"""What a next-item run does in service, beside plain lists."""
