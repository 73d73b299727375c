"""`watch` puts this folder on the path of the interpreters that a script starts."""
