"""Small parts that several packages share: closing, seeds, and sending descriptors."""
