"""Leases, runs and attempts, in SQLite or PostgreSQL.

Each operation is a plain function of a connection. ``Database`` runs it in one transaction, off the event loop.
"""
