"""Many runs: scheduling, progress, loggers and tuning."""
