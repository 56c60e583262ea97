"""How many silent mistakes the checks name, how often they are wrong, and what they cost."""
