"""The exchange in the event engine: one send to all neighbours, and one wake-up for all that come back."""
