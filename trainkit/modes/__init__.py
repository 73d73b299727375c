"""What a job can do besides training: evaluate, export, extract features, and verify."""
