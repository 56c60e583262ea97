"""Working with objects and recipes that were written for SpeechBrain."""
