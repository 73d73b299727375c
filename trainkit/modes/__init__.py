"""What a job can do besides training: evaluate, extract features, and verify."""
