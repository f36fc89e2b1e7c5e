"""Listings of folders in another order."""
