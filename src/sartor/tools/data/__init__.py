"""The users' files that commands read: arrays, pictures and labels."""
