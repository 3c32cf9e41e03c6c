"""The record schema and its files. Never imports torch."""
