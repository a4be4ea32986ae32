"""Small parts that several packages share, and that need nothing but the extension."""
