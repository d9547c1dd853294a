"""What `tools.fuzz` and `tools.damage` share: sound models, ways to spoil them, and the trial."""
