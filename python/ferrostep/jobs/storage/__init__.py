"""Moves a job's files: locations, archives and the layout of its output."""
