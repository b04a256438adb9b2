"""Searching for tilings that beat the built-in ones on this device."""
