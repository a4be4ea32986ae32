"""The NumPy dict. `classes` has every method, and the other modules have the work they call."""
