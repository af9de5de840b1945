"""What the program asked for: tasks, calls, futures and handles."""
