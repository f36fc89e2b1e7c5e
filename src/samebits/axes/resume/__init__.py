"""What `check --vary` changes."""
