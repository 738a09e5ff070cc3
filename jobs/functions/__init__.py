"""The parts of `jobs/user_code.py`: what a user's function consists of, and how each part reaches the workers."""
