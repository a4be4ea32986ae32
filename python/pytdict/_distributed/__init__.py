"""Work between machines, over MPI."""
