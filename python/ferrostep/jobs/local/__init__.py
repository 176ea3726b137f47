"""Runs a job on this machine: its hosts, their processes and its record."""
