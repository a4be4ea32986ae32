"""What pytdict.vector is made of."""
