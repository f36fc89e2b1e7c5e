"""An environment variable with another value."""
