"""The networks that label windows and images."""
