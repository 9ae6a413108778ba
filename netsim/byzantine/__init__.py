"""Attacks, trust evidence and trust rules."""

from netsim.byzantine import attacks

__all__ = ["attacks"]  # importing it registers the shipped kinds before a user's
