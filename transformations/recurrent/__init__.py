"""Finds recurrences over tokens, and proves which op each one is."""
