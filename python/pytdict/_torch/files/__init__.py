"""Saving, mapping and opening torch dicts."""
