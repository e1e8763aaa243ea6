"""Cases, and the two things done with them: checking a device, and timing it."""
