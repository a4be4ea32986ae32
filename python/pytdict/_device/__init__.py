"""Device names, places for new memory, streams and transfers."""
