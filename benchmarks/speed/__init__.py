"""Time per step beside a plain loop and other trainers, and the other performance targets."""
