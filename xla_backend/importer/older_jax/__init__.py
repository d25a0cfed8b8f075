"""Readers of what only older versions of JAX wrote. They stay, because users' files hold it."""
