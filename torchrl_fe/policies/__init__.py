"""What the user gets: policies, their files and their plans."""
