"""Starts processes, bounds what they may write, and ends all that they leave behind."""
