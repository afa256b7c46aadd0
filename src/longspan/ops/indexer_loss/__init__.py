"""The KL loss that teaches the selector to imitate attention."""
