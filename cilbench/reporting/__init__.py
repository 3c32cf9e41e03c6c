"""Metrics, tables and plots, from records alone. Never imports torch."""
