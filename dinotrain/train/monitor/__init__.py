"""What watches a run: its health, its speed and its scores."""
