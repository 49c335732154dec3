"""From a run's scores to lists: rules, request files and the fallback."""
