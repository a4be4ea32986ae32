"""Random programs, run line by line on pytdict and on tensordict."""
