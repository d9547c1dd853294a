"""What the commands work out, in a folder for each. `cli` has their flags."""
