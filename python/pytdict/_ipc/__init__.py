"""Work between the processes of one machine: the pool, its tasks, and the board."""
