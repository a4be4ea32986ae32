"""What pytdict.sb3 is made of."""
