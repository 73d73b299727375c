"""The world, the checked exchange, and the collectives built on it."""
