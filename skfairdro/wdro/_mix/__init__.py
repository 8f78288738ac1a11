"""The worst case when the mix of people changes."""
