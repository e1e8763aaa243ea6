"""Backends and their devices: what each accepts, how it is found, and where data lives."""
