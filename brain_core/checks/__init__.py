"""Checks for silent mistakes: those that raise no error and make no NaN, but leave a worse model."""
