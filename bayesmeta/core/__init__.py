"""The vocabulary: problems, histories, objectives, losses, estimates and errors."""
