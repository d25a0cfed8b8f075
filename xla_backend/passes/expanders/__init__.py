"""Passes that rewrite a module into the small core of ops, on real types, that a backend must implement."""
