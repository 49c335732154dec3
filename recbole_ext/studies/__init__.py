"""Many runs: studies, comparisons, tuning and reports."""
