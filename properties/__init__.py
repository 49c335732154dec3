"""Every default setting, as YAML."""
