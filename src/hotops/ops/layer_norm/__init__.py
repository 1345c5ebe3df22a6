"""Layer norm, with the casts that autocast would put on either side of it."""
