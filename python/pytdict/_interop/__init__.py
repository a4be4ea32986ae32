"""Turns any dict that a caller gives into the library's handle, and results back again."""
