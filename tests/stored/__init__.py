"""What users stored with earlier releases, which every later one must open."""
