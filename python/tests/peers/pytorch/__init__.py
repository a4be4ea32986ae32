"""pytdict.torch: its dicts, and the services with torch leaves."""
